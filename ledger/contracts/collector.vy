# pragma version 0.4.3
# Pulls a deposit with the payer's EIP-3009 authorization, whose nonce ties it to one channel.

interface Token:
    def transfer(to: address, amount: uint256) -> bool: nonpayable
    def receiveWithAuthorization(
        owner: address,
        to: address,
        amount: uint256,
        validAfter: uint256,
        validBefore: uint256,
        nonce: bytes32,
        signature: Bytes[65],
    ): nonpayable

CHANNELS: constant(address) = 0x4020074e9dF2ce1deE5A9C1b5c3f541D02a10003


@external
def collect(payer: address, token: address, amount: uint256, channelId: bytes32, collectorData: Bytes[256]):
    assert msg.sender == CHANNELS, "only the channels contract may collect"
    after: uint256 = 0
    before: uint256 = 0
    salt: uint256 = 0
    signature: Bytes[65] = b""
    after, before, salt, signature = abi_decode(collectorData, (uint256, uint256, uint256, Bytes[65]))
    nonce: bytes32 = keccak256(abi_encode(channelId, salt))
    extcall Token(token).receiveWithAuthorization(payer, self, amount, after, before, nonce, signature)
    assert extcall Token(token).transfer(CHANNELS, amount)
