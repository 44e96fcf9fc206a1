"""The kinds of evidence that a log line can be. The reporter is the process that printed the line."""

from enum import StrEnum, auto


class Kind(StrEnum):
    """The keys of the signature files. A line that fits several kinds is of the first one listed here."""

    HARMLESS = auto()
    ADDRESS = auto()  # tells the reporter's own address
    CHECKPOINT = auto()  # the trainer itself says that its checkpoint is unreadable
    DEAD = auto()  # the named host is down or does not answer
    DEVICE = auto()  # the reporter's hardware is broken
    LINK = auto()  # the reporter's network adapter or port is broken
    WALLTIME = auto()
    PREEMPTED = auto()
    DISK_FULL = auto()
    QUOTA = auto()
    SOFTWARE = auto()
    SHELL = auto()  # a shell's complaint, after which scripts often go on
    UNUSABLE = auto()  # the reporter cannot open a device; on most hosts, the set-up is wrong
    FAULT = auto()  # a device fault that either bad hardware or a bad kernel can cause
    MOUNT = auto()  # the reporter cannot see a folder; on most hosts, the path is wrong
    DIVERGED = auto()
    AWAITED = auto()  # the named ranks did not arrive
    ROUTE = auto()  # traffic between the reporter and a peer failed; either end may be at fault
    TIMEOUT = auto()  # the reporter waited for others
    LOST = auto()  # the reporter lost a peer
    DETACHED = auto()  # the reporter's file system client lost its servers
    STORAGE = auto()
    CORRUPT = auto()  # a file will not parse
    LIBRARY = auto()  # a communication library failed inside the reporter
    EXIT = auto()  # a launcher says how a process ended
    TEARDOWN = auto()  # the ranks are being ended, so later deaths prove nothing
    ABORT = auto()  # the program says that it aborts: an assertion, a fatal check, an uncaught C++ exception
    CRASH = auto()  # something failed, but the line does not say why
    SUMMARY = auto()  # torchrun's failure summary reaches its root cause
    DEAD_NEXT = auto()  # the host on a line of its own, below, is down
    SUMMARY_HOST = auto()  # a host on a line of its own
    SUMMARY_RANK = auto()  # the root cause's rank
    SUMMARY_EXIT = auto()  # how the root cause ended
    BACKGROUND = auto()  # the next exception ends only a thread
    IGNORED = auto()  # the next exception does not end the process
    CHAINED = auto()  # the next exception follows from the last
    TRACEBACK = auto()  # a traceback begins; of another process, if the line names one
    EXCEPTION = auto()  # any other exception
    WORKER = auto()  # the exception comes from a data loader
    SETTLED = auto()  # a load or a save has ended
    LOADING = auto()
    SAVING = auto()
    FINISHED = auto()  # training says that it is over
    ABORT_HINT = auto()  # words such as "fatal", which explain an abort if one follows and else mean nothing


# What a healthy rank prints when another rank, or the network, has failed.
PEER_ERRORS = (Kind.ROUTE, Kind.TIMEOUT, Kind.LOST, Kind.AWAITED)
SCHEDULER_NOTICES = (Kind.WALLTIME, Kind.PREEMPTED)
CRASHES = (Kind.ABORT, Kind.CRASH)
ABORT_MESSAGES = (Kind.ABORT, Kind.ABORT_HINT)
# What a program says of its own progress.
ACTIVITY = (Kind.ADDRESS, Kind.WORKER, Kind.SETTLED, Kind.LOADING, Kind.SAVING, Kind.FINISHED)
# The lines that are not kept as findings, and only change the meaning of later ones.
CONTEXT = frozenset((*ACTIVITY, Kind.TRACEBACK, Kind.IGNORED, Kind.BACKGROUND, Kind.CHAINED)) - {
    Kind.FINISHED
}
OUT_OF_SPACE = (Kind.DISK_FULL, Kind.QUOTA)
