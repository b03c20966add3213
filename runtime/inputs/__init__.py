"""From what a user holds (a file, an array, a GPU frame) to the frame that an encoder reads."""
