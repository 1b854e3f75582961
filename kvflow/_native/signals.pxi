# A signal handler may raise between any two lines of Python, and so in any `finally` block. It cannot raise here.

def fenced(work, fence):
    try:
        return work()
    except BaseException as error:
        latest = error
    while True:
        try:
            fence()
            break
        except (MemoryError, RecursionError):  # Trying again would not help.
            raise
        except BaseException as error:
            latest = error
    raise latest
