"""`-m`: sweeps and searches, whose trials Ray Tune schedules.

`study` turns a command line into a `state`: the configs to try, and their trials. The `driver` hands the
`trial_queue` to Tune in `scheduling`, and each trial runs under a `trial_actor`. `proposals` adds trials, and
`pruning` ends some early. `ranking` and `reports` say what came of it.
"""
