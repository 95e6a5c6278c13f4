import subprocess
import sys

import numpy as np
import pytest
import torch

from lease_envs import cli, plain_errors, progress


def test_progress_in_a_log_is_an_occasional_plain_line(capsys, monkeypatch):
    assert list(progress(range(3), "Quick")) == [0, 1, 2] and not capsys.readouterr().err
    with progress(None, "Slow", total=10, miniters=1) as bar:
        start = bar._time()
        for second in range(10, 101, 10):
            monkeypatch.setattr(bar, "_time", lambda second=second: start + second + second / 100)
            bar.update()
    printed = capsys.readouterr().err
    assert [line.split(" after")[0] for line in printed.splitlines() if line.strip()] == [
        f"Slow: {n} of 10" for n in (3, 6, 9)
    ]


@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
def test_running_out_of_memory_is_one_line(allocate):
    with pytest.raises(SystemExit, match="out of memory"), plain_errors():
        allocate(2**55)


@pytest.mark.slow
def test_commands_stop_torchs_threads_spinning_and_imports_do_not(monkeypatch):
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    monkeypatch.setenv("OMP_DISPLAY_ENV", "verbose")
    shown = [
        subprocess.run([sys.executable, *words], capture_output=True, text=True).stderr
        for words in (["-m", "lease_agents.data"], ["-c", "import lease_agents.data"])
    ]
    if "GOMP_SPINCOUNT" not in shown[1]:
        pytest.skip("this torch does not use GNU OpenMP")
    assert ["GOMP_SPINCOUNT = '2000'" in text for text in shown] == [True, False]


def test_a_flag_takes_all_its_values_at_once_and_none_is_dropped():
    command = cli.parse(["build", "--seed", "1", "mine", "--labels", "a.csv", "b.csv"])
    assert (command.name, [*map(str, command.labels)]) == ("mine", ["a.csv", "b.csv"])
    with pytest.raises(SystemExit, match="--max-change is given twice"):
        cli.main(["build", "mine", "--max-change", "a=1", "--max_change=b=2"])
