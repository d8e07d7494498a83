"""Importers: from the files that users bring to classes of images. `detect.read_source` picks one."""
