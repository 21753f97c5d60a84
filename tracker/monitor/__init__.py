"""Watch the service live: a browser page, and a bridge to 3D Slicer. Neither can change anything."""
