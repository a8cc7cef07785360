"""One module for each detector library, each importing that library alone."""
