"""Back up a project while it is in use, and repair a plain file copy of one."""
