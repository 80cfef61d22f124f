"""Running a scheduled step on a device."""
