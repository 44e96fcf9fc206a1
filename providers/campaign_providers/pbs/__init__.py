"""PBS Professional and OpenPBS, through their command-line clients."""
