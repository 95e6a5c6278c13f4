"""`python -m lease_envs` is the `lease` command."""

from lease_envs.cli import main

main()
