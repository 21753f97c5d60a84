"""Sources of clouds: devices, their recordings, and folders of files."""
