"""The watching that lives in a Slurm job, as its user: it passes on signals, names hangs, counts
what the job uses, and starts the job again.

`lead` takes the place of the batch script. It starts the ranks, and one `node` on each host.
"""
