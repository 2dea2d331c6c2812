"""Every bound that a peer can run into. docs/protocol.md and docs/networking.md list them."""

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

FRAME_BYTES = 2 * MIB
REQUEST_BYTES = 32 * KIB  # any message but a lease's, or the answer to a request of ours
CHUNK_BYTES = MIB
LARGE_FILE_BYTES = MIB
SIGNED_BYTES = 16 * KIB
BID_BYTES = 4 * KIB  # it must fit inside an award
LIST_ITEMS = 8192
TEXT_CHARS = 500
COMMAND_BYTES = MIB

MANIFEST_BYTES = 64 * MIB
MANIFEST_ENTRIES = 250_000
PATH_BYTES = 1024
PATH_DEPTH = 64
FOLDER_BYTES = 1024 * GIB
LOG_BYTES = 16 * GIB

AMOUNT = 10**18  # sums of a few still fit SQLite's integers
DURATION_MS = 366 * 24 * 3_600_000
GPUS, OFFERS = 1024, 16
NODES, REPLICAS, PARALLEL = 64, 64, 256
TRIALS, TRIALS_QUEUED, VERDICT_BYTES = 100_000, 64, 8 * KIB
INPUTS = 100
OUTPUT_PATTERNS, PATTERN_CHARS = 100, 200
EXECS, CONNECTIONS_TO_PORT = 16, 1024  # at once, for one lease

RECORD_LIFE_MS = 24 * 3_600_000
CLOCK_SKEW_MS = 2 * 3_600_000
RECORDS, RECORDS_BYTES = 20_000, 32 * MIB
RECORDS_IN_PAGE = 100
RELAYS_IN_ANSWER = 8

CONNECTIONS, CONNECTIONS_OF_PEER = 1000, 4
HANDSHAKES, HANDSHAKES_OF_SOURCE, HANDSHAKE_S = 512, 64, 10
STREAMS_OF_PEER = 256
HELD_BYTES, RELAY_HELD_BYTES = 64 * MIB, 256 * MIB  # unread or unsent, outside leases
DIAL_S = 5
PING_AFTER_S, PONG_S = 10, 15
IDLE_CIRCUIT_S = 60
NEIGHBOURS = 256
RELAYED_HOSTS_OF_SOURCE = 32
CIRCUITS_TO_HOST, CIRCUITS_OF_SOURCE_TO_HOST = 128, 16
LEAST_RELAYED_BYTES_A_SECOND = 64_000

BID_LIFE_MS = 10_000
RECEIPT_EVERY_MS = 5_000
CREDIT_MS = 60_000
START_MS, LATEST_START_MS = 30_000, 120_000
STOP_GRACE_S = 5
SAVING_GRACE_S = 120
REPLY_S = 30
FUNDING_S = 120
CHAIN_S = 600  # for a transaction to be confirmed
HOLD_MS = 300_000  # at least the longest that a buyer redials
KEEP_OUTPUTS_S = 24 * 3600  # and other files that a job left on its host
PAUSE_MS = 30 * 60_000
PREPAY_MS = 7 * 24 * 3_600_000
CHALLENGE_STEP_S = 180  # the first loads PyTorch and compiles
PULL_S = 1800
DOWNLOAD_S = 3600
REACH_S, START_BARRIER_S = 8, 3600  # for nodes to reach each other, and for the slowest to be ready
RESTART_S = 120
HEARTBEAT_S, SILENCE_S = 5.5, 12  # two missed, and a margin
# A young job has little to lose by moving, so its host is given up sooner.
YOUNG_MS, YOUNG_HEARTBEAT_S, YOUNG_SILENCE_S = 60_000, 2.6, 4.5
IDLE_LINK_S = 600
# Of a buyer whose upload was cut: how many, the wait for each, and the time for all beyond the upload's own.
RETURNS, RETURN_S, RETURNS_S = 20, 60, 600
WAIT_FOR_ROOM_MS = 20_000
SLOWEST_BYTES_A_SECOND = 125_000


def staging_s(size_bytes: int, entries: int) -> float:
    """How long a folder may take to cross: a link of 1 Mbit/s and a slow disk still make it."""
    return 2 * REPLY_S + size_bytes / SLOWEST_BYTES_A_SECOND + entries / 100


def reread_s(size_bytes: int) -> float:
    """For a slow disk to read what a cut transfer had already moved."""
    return size_bytes / (20 * MIB)


def saving_grace_s(paid_ms: int) -> float:
    """Beyond the usual grace, for a stopped job that is still writing its checkpoint. It is not billed."""
    return min(max(paid_ms / 10_000, STOP_GRACE_S), SAVING_GRACE_S)
