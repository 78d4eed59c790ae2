name: none  # one run; with -m, a sweep
