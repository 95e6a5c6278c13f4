"""What a build is, and making, updating, storing, migrating and exporting one."""
