"""The interfaces through which provider and buyer touch the world.

`peer.node` wires in the real adapters and the simulator wires in fakes. The chain's interface is in
`ledger.chain`, and the GPUs' in `gpu.backend`.
"""
