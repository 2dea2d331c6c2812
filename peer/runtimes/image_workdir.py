"""What a job writes to its image's WORKDIR joins its working directory, where outputs are looked for."""

# Where the WORKDIR is the root, changes to these are installations and caches, not the job's results.
SYSTEM_FOLDERS = frozenset(
    {"bin", "boot", "etc", "home", "lib", "lib64", "root", "sbin", "usr", "var"}
    | {"dev", "mesh", "proc", "run", "sys", "tmp"}
)
CLASH_SUFFIX = ".in-image"  # for a name that the working directory has too
