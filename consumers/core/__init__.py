"""Which event may run, what a failure leads to, and what may be committed. No thread, lock, socket or clock."""
