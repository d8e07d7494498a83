"""What a run folder holds, and opening one."""
