# Any PBS Professional or OpenPBS cluster. Requests are passed on unchecked.
scheduler: pbs
launcher: mpiexec
