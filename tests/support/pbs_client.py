"""qsub, qstat and the rest of the PBS stand-in: pass the command line to the server, and print its reply."""

import json
import os
import socket
import sys

if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(sys.argv[1])
        call = {"argv": sys.argv[2:], "cwd": os.getcwd(), "on_node": "PBS_ENVIRONMENT" in os.environ}
        connection.sendall(json.dumps(call).encode())
        connection.shutdown(socket.SHUT_WR)
        code, out, err = json.load(connection.makefile())
    sys.stdout.write(out)
    sys.stderr.write(err)
    sys.exit(code)
