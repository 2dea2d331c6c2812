# pragma version 0.4.3
# x402 batch-settlement channels for the devnet: the calls that the two parties make themselves.

from ethereum.ercs import IERC20

import typed_data

interface Collector:
    def collect(payer: address, token: address, amount: uint256, channelId: bytes32, data: Bytes[256]): nonpayable

struct Config:
    payer: address
    payerAuthorizer: address
    receiver: address
    receiverAuthorizer: address
    token: address
    withdrawDelay: uint40
    salt: bytes32

struct Voucher:
    channel: Config
    maxClaimableAmount: uint128

struct Row:
    voucher: Voucher
    signature: Bytes[65]
    totalClaimed: uint128

struct Escrow:
    held: uint128  # with what was claimed
    totalClaimed: uint128

struct Withdrawal:
    amount: uint128
    initiatedAt: uint40

struct Earnings:
    totalClaimed: uint128
    totalSettled: uint128

event Settled:
    receiver: indexed(address)
    token: indexed(address)
    sender: indexed(address)
    amount: uint128

CONFIG_TYPE: constant(bytes32) = keccak256(
    "ChannelConfig(address payer,address payerAuthorizer,address receiver,address receiverAuthorizer,address token,uint40 withdrawDelay,bytes32 salt)"
)
VOUCHER_TYPE: constant(bytes32) = keccak256("Voucher(bytes32 channelId,uint128 maxClaimableAmount)")
MAX_ROWS: constant(uint256) = 100

channels: public(HashMap[bytes32, Escrow])
pendingWithdrawals: public(HashMap[bytes32, Withdrawal])
refundNonce: public(HashMap[bytes32, uint256])
receivers: public(HashMap[address, HashMap[address, Earnings]])


@view
def _digest(fields: bytes32) -> bytes32:
    domain: bytes32 = typed_data.separator(keccak256("x402 Batch Settlement"), keccak256("1"))
    return typed_data.digest(domain, fields)


@view
def _id(config: Config) -> bytes32:
    return self._digest(keccak256(abi_encode(CONFIG_TYPE, config)))


@view
def _voucher_digest(id: bytes32, ceiling: uint128) -> bytes32:
    return self._digest(keccak256(abi_encode(VOUCHER_TYPE, id, ceiling)))


@view
def _unclaimed(id: bytes32) -> uint128:
    return self.channels[id].held - self.channels[id].totalClaimed


def _give_back(config: Config, id: bytes32, wanted: uint128) -> uint128:
    amount: uint128 = min(wanted, self._unclaimed(id))
    if amount > 0:
        self.channels[id].held -= amount
        assert extcall IERC20(config.token).transfer(config.payer, convert(amount, uint256))
    return amount


@external
@view
def getChannelId(config: Config) -> bytes32:
    return self._id(config)


@external
@view
def getVoucherDigest(channelId: bytes32, maxClaimableAmount: uint128) -> bytes32:
    return self._voucher_digest(channelId, maxClaimableAmount)


@external
@nonreentrant
def deposit(config: Config, amount: uint128, collector: address, collectorData: Bytes[256]):
    assert empty(address) not in [config.payer, config.receiver, config.receiverAuthorizer], "bad channel"
    assert config.withdrawDelay >= 900 and config.withdrawDelay <= 30 * 86400, "bad withdrawal delay"
    assert amount > 0, "empty deposit"
    id: bytes32 = self._id(config)
    self.channels[id].held += amount
    expected: uint256 = staticcall IERC20(config.token).balanceOf(self) + convert(amount, uint256)
    extcall Collector(collector).collect(config.payer, config.token, convert(amount, uint256), id, collectorData)
    assert staticcall IERC20(config.token).balanceOf(self) == expected, "deposit did not arrive"


@external
@nonreentrant
def claim(rows: DynArray[Row, MAX_ROWS]):
    assert len(rows) > 0, "empty batch"
    for row: Row in rows:
        config: Config = row.voucher.channel
        assert msg.sender in [config.receiver, config.receiverAuthorizer], "not the receiver"
        id: bytes32 = self._id(config)
        escrow: Escrow = self.channels[id]
        if row.totalClaimed <= escrow.totalClaimed:
            continue
        assert row.totalClaimed <= row.voucher.maxClaimableAmount, "claim exceeds voucher"
        assert row.totalClaimed <= escrow.held, "claim exceeds balance"
        signer: address = config.payer if config.payerAuthorizer == empty(address) else config.payerAuthorizer
        typed_data.require_signer(signer, self._voucher_digest(id, row.voucher.maxClaimableAmount), row.signature)
        self.channels[id].totalClaimed = row.totalClaimed
        self.receivers[config.receiver][config.token].totalClaimed += row.totalClaimed - escrow.totalClaimed


@external
@nonreentrant
def settle(receiver: address, token: address):
    earnings: Earnings = self.receivers[receiver][token]
    due: uint128 = earnings.totalClaimed - earnings.totalSettled
    if due > 0:
        self.receivers[receiver][token].totalSettled = earnings.totalClaimed
        assert extcall IERC20(token).transfer(receiver, convert(due, uint256))
        log Settled(receiver=receiver, token=token, sender=msg.sender, amount=due)


@external
@nonreentrant
def refund(config: Config, amount: uint128):
    assert msg.sender in [config.receiver, config.receiverAuthorizer], "not the receiver"
    assert amount > 0, "empty refund"
    id: bytes32 = self._id(config)
    self.refundNonce[id] += 1
    returned: uint128 = self._give_back(config, id, amount)
    # A refund counts toward a withdrawal that is under way.
    if returned >= self.pendingWithdrawals[id].amount:
        self.pendingWithdrawals[id] = empty(Withdrawal)
    else:
        self.pendingWithdrawals[id].amount -= returned


@external
@nonreentrant
def initiateWithdraw(config: Config, amount: uint128):
    assert msg.sender in [config.payer, config.payerAuthorizer], "not the payer"
    id: bytes32 = self._id(config)
    assert self.pendingWithdrawals[id].initiatedAt == 0, "already withdrawing"
    assert amount > 0 and amount <= self._unclaimed(id), "bad amount"
    self.pendingWithdrawals[id] = Withdrawal(amount=amount, initiatedAt=convert(block.timestamp, uint40))


@external
@nonreentrant
def finalizeWithdraw(config: Config):
    assert msg.sender in [config.payer, config.payerAuthorizer], "not the payer"
    id: bytes32 = self._id(config)
    pending: Withdrawal = self.pendingWithdrawals[id]
    assert pending.initiatedAt != 0, "not withdrawing"
    assert block.timestamp >= convert(pending.initiatedAt + config.withdrawDelay, uint256), "too early"
    self.pendingWithdrawals[id] = empty(Withdrawal)
    self._give_back(config, id, pending.amount)
