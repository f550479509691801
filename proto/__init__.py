"""The versioned gRPC contract, and the stubs that `make stubs` generates from it."""

# A replica that does not lead refuses calls with UNAVAILABLE and this key in its trailing metadata.
# The value is the leader's HOST:PORT, or empty.
LEADER_KEY = "elastic-comm-leader"

# The shared setting that tells one script's workers from another's, in a job without a name.
SCRIPT_KEY = "script"
