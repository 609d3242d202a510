"""A count of this process's steps of work, by which a watchdog tells slow work from hung work."""

count = 0


def beat() -> None:
    global count
    count += 1
