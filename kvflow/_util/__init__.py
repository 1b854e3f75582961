"""Small helpers that know nothing of engines: sizes, times, limits, tasks, threads and logs."""
