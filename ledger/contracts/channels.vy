# pragma version 0.4.3
# x402 batch-settlement channels for the devnet, with the published contract's calls, events and errors.
# Vyper bounds every array, and signatures by contracts (EIP-1271) are left out.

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

struct Withdrawal:
    amount: uint128
    initiatedAt: uint40

event ChannelCreated:
    channelId: indexed(bytes32)
    config: Config

event ChannelClosed:
    channelId: indexed(bytes32)
    config: Config

event Deposited:
    channelId: indexed(bytes32)
    sender: indexed(address)
    amount: uint128
    newBalance: uint128

event Claimed:
    channelId: indexed(bytes32)
    sender: indexed(address)
    claimAmount: uint128
    newTotalClaimed: uint128

event Settled:
    receiver: indexed(address)
    token: indexed(address)
    sender: indexed(address)
    amount: uint128

event Refunded:
    channelId: indexed(bytes32)
    sender: indexed(address)
    amount: uint128

event WithdrawInitiated:
    channelId: indexed(bytes32)
    amount: uint128
    finalizeAfter: uint40

event WithdrawFinalized:
    channelId: indexed(bytes32)
    sender: indexed(address)
    amount: uint128

CONFIG_TYPE: constant(bytes32) = keccak256(
    "ChannelConfig(address payer,address payerAuthorizer,address receiver,address receiverAuthorizer,address token,uint40 withdrawDelay,bytes32 salt)"
)
VOUCHER_TYPE: constant(bytes32) = keccak256("Voucher(bytes32 channelId,uint128 maxClaimableAmount)")
REFUND_TYPE: constant(bytes32) = keccak256("Refund(bytes32 channelId,uint256 nonce,uint128 amount)")
ENTRY_TYPE: constant(bytes32) = keccak256(
    "ClaimEntry(bytes32 channelId,uint128 maxClaimableAmount,uint128 totalClaimed)"
)
BATCH_TYPE: constant(bytes32) = keccak256(
    "ClaimBatch(ClaimEntry[] claims)ClaimEntry(bytes32 channelId,uint128 maxClaimableAmount,uint128 totalClaimed)"
)
MAX_ROWS: constant(uint256) = 100
MAX_CALLS: constant(uint256) = 64
LOW: constant(uint256) = 2**128 - 1

# Two totals share each word, so that a claim changes a slot that is already in use, at a quarter of the gas.
escrows: HashMap[bytes32, uint256]  # claimed, then the balance, which includes it
earnings: HashMap[address, HashMap[address, uint256]]  # settled, then claimed
withdrawals: HashMap[bytes32, Withdrawal]
refundNonce: public(HashMap[bytes32, uint256])


@pure
def _fail(error: String[40]):
    raw_revert(slice(keccak256(error), 0, 4))


@view
def _domain() -> bytes32:
    return typed_data.separator(keccak256("x402 Batch Settlement"), keccak256("1"))


@pure
def _id(domain: bytes32, config: Config) -> bytes32:
    return typed_data.digest(domain, keccak256(abi_encode(CONFIG_TYPE, config)))


@pure
def _voucher_digest(domain: bytes32, id: bytes32, ceiling: uint128) -> bytes32:
    return typed_data.digest(domain, keccak256(abi_encode(VOUCHER_TYPE, id, ceiling)))


@view
def _refund_digest(id: bytes32, nonce: uint256, amount: uint128) -> bytes32:
    return typed_data.digest(self._domain(), keccak256(abi_encode(REFUND_TYPE, id, nonce, amount)))


@pure
def _entry(domain: bytes32, row: Row) -> bytes32:
    id: bytes32 = self._id(domain, row.voucher.channel)
    return keccak256(abi_encode(ENTRY_TYPE, id, row.voucher.maxClaimableAmount, row.totalClaimed))


@pure
def _batch_digest(domain: bytes32, entries: DynArray[bytes32, MAX_ROWS]) -> bytes32:
    joined: bytes32 = keccak256(slice(abi_encode(entries, ensure_tuple=False), 32, 32 * len(entries)))
    return typed_data.digest(domain, keccak256(abi_encode(BATCH_TYPE, joined)))


@view
def _require_signer(signer: address, message: bytes32, signature: Bytes[65]):
    if not typed_data.signed_by(signer, message, signature):
        self._fail("InvalidSignature()")


@view
def _unclaimed(id: bytes32) -> uint128:
    escrow: uint256 = self.escrows[id]
    return convert((escrow & LOW) - (escrow >> 128), uint128)


def _claim(domain: bytes32, row: Row):
    id: bytes32 = self._id(domain, row.voucher.channel)
    escrow: uint256 = self.escrows[id]
    total: uint256 = convert(row.totalClaimed, uint256)
    if total <= escrow >> 128:
        return
    if row.totalClaimed > row.voucher.maxClaimableAmount:
        self._fail("ClaimExceedsCeiling()")
    if total > escrow & LOW:
        self._fail("ClaimExceedsBalance()")
    signer: address = row.voucher.channel.payerAuthorizer
    if signer == empty(address):
        signer = row.voucher.channel.payer
    self._require_signer(signer, self._voucher_digest(domain, id, row.voucher.maxClaimableAmount), row.signature)
    gain: uint256 = total - (escrow >> 128)
    self.escrows[id] = total << 128 | escrow & LOW
    self.earnings[row.voucher.channel.receiver][row.voucher.channel.token] += gain
    log Claimed(channelId=id, sender=msg.sender, claimAmount=convert(gain, uint128), newTotalClaimed=row.totalClaimed)


def _give_back(config: Config, id: bytes32, wanted: uint128) -> uint128:
    amount: uint128 = min(wanted, self._unclaimed(id))
    if amount > 0:
        self.escrows[id] -= convert(amount, uint256)
        if self.escrows[id] == 0:
            log ChannelClosed(channelId=id, config=config)
        assert extcall IERC20(config.token).transfer(config.payer, convert(amount, uint256))
    return amount


def _refund(config: Config, id: bytes32, amount: uint128):
    if amount == 0:
        self._fail("ZeroRefund()")
    self.refundNonce[id] += 1
    returned: uint128 = self._give_back(config, id, amount)
    if returned == 0:
        return
    log Refunded(channelId=id, sender=msg.sender, amount=returned)
    # A refund counts toward a withdrawal that is under way.
    if returned >= self.withdrawals[id].amount:
        self.withdrawals[id] = empty(Withdrawal)
    else:
        self.withdrawals[id].amount -= returned


@external
@view
def channels(channelId: bytes32) -> (uint128, uint128):
    escrow: uint256 = self.escrows[channelId]
    return convert(escrow & LOW, uint128), convert(escrow >> 128, uint128)


@external
@view
def pendingWithdrawals(channelId: bytes32) -> (uint128, uint40):
    return self.withdrawals[channelId].amount, self.withdrawals[channelId].initiatedAt


@external
@view
def receivers(receiver: address, token: address) -> (uint128, uint128):
    totals: uint256 = self.earnings[receiver][token]
    return convert(totals & LOW, uint128), convert(totals >> 128, uint128)


@external
@view
def getChannelId(config: Config) -> bytes32:
    return self._id(self._domain(), config)


@external
@view
def getVoucherDigest(channelId: bytes32, maxClaimableAmount: uint128) -> bytes32:
    return self._voucher_digest(self._domain(), channelId, maxClaimableAmount)


@external
@view
def getRefundDigest(channelId: bytes32, nonce: uint256, amount: uint128) -> bytes32:
    return self._refund_digest(channelId, nonce, amount)


@external
@view
def getClaimBatchDigest(rows: DynArray[Row, MAX_ROWS]) -> bytes32:
    domain: bytes32 = self._domain()
    entries: DynArray[bytes32, MAX_ROWS] = []
    for row: Row in rows:
        entries.append(self._entry(domain, row))
    return self._batch_digest(domain, entries)


@external
@nonreentrant
def deposit(config: Config, amount: uint128, collector: address, collectorData: Bytes[256]):
    if empty(address) in [config.payer, config.receiver, config.receiverAuthorizer, config.token]:
        self._fail("InvalidChannel()")
    if config.withdrawDelay < 900 or config.withdrawDelay > 30 * 86400:
        self._fail("WithdrawDelayOutOfRange()")
    if amount == 0:
        self._fail("ZeroDeposit()")
    if collector == empty(address):
        self._fail("InvalidCollector()")
    id: bytes32 = self._id(self._domain(), config)
    before: uint256 = self.escrows[id]
    units: uint256 = convert(amount, uint256)
    if (before & LOW) + units > LOW:
        self._fail("DepositOverflow()")
    self.escrows[id] = before + units
    expected: uint256 = staticcall IERC20(config.token).balanceOf(self) + units
    extcall Collector(collector).collect(config.payer, config.token, units, id, collectorData)
    if staticcall IERC20(config.token).balanceOf(self) != expected:
        self._fail("DepositCollectionFailed()")
    if before == 0:
        log ChannelCreated(channelId=id, config=config)
    log Deposited(channelId=id, sender=msg.sender, amount=amount, newBalance=convert((before & LOW) + units, uint128))


@external
@nonreentrant
def claim(rows: DynArray[Row, MAX_ROWS]):
    if len(rows) == 0:
        self._fail("EmptyBatch()")
    domain: bytes32 = self._domain()
    for row: Row in rows:
        if msg.sender not in [row.voucher.channel.receiver, row.voucher.channel.receiverAuthorizer]:
            self._fail("NotAuthorizedToClaim()")
        self._claim(domain, row)


@external
@nonreentrant
def claimWithSignature(rows: DynArray[Row, MAX_ROWS], authorizerSignature: Bytes[65]):
    if len(rows) == 0:
        self._fail("EmptyBatch()")
    domain: bytes32 = self._domain()
    authorizer: address = rows[0].voucher.channel.receiverAuthorizer
    entries: DynArray[bytes32, MAX_ROWS] = []
    for row: Row in rows:
        entries.append(self._entry(domain, row))
    self._require_signer(authorizer, self._batch_digest(domain, entries), authorizerSignature)
    for row: Row in rows:
        if row.voucher.channel.receiverAuthorizer != authorizer:
            self._fail("NotReceiverAuthorizer()")
        self._claim(domain, row)


@external
@nonreentrant
def settle(receiver: address, token: address):
    totals: uint256 = self.earnings[receiver][token]
    claimed: uint256 = totals & LOW
    due: uint256 = claimed - (totals >> 128)
    if due > 0:
        self.earnings[receiver][token] = claimed << 128 | claimed
        assert extcall IERC20(token).transfer(receiver, due)
        log Settled(receiver=receiver, token=token, sender=msg.sender, amount=convert(due, uint128))


@external
@nonreentrant
def refund(config: Config, amount: uint128):
    if msg.sender not in [config.receiver, config.receiverAuthorizer]:
        self._fail("NotAuthorizedToRefund()")
    self._refund(config, self._id(self._domain(), config), amount)


@external
@nonreentrant
def refundWithSignature(config: Config, amount: uint128, nonce: uint256, signature: Bytes[65]):
    id: bytes32 = self._id(self._domain(), config)
    if nonce != self.refundNonce[id]:
        self._fail("InvalidRefundNonce()")
    self._require_signer(config.receiverAuthorizer, self._refund_digest(id, nonce, amount), signature)
    self._refund(config, id, amount)


@external
@nonreentrant
def initiateWithdraw(config: Config, amount: uint128):
    if msg.sender not in [config.payer, config.payerAuthorizer]:
        self._fail("InvalidChannel()")
    if amount == 0:
        self._fail("NothingToWithdraw()")
    id: bytes32 = self._id(self._domain(), config)
    if self.withdrawals[id].initiatedAt != 0:
        self._fail("WithdrawalAlreadyPending()")
    if amount > self._unclaimed(id):
        self._fail("WithdrawAmountExceedsAvailable()")
    now: uint40 = convert(block.timestamp, uint40)
    self.withdrawals[id] = Withdrawal(amount=amount, initiatedAt=now)
    log WithdrawInitiated(channelId=id, amount=amount, finalizeAfter=now + config.withdrawDelay)


@external
@nonreentrant
def finalizeWithdraw(config: Config):
    if msg.sender not in [config.payer, config.payerAuthorizer]:
        self._fail("NotAuthorizedToFinalizeWithdraw()")
    id: bytes32 = self._id(self._domain(), config)
    pending: Withdrawal = self.withdrawals[id]
    if pending.initiatedAt == 0:
        self._fail("WithdrawalNotPending()")
    if block.timestamp < convert(pending.initiatedAt + config.withdrawDelay, uint256):
        self._fail("WithdrawDelayNotElapsed()")
    self.withdrawals[id] = empty(Withdrawal)
    returned: uint128 = self._give_back(config, id, pending.amount)
    log WithdrawFinalized(channelId=id, sender=msg.sender, amount=returned)


@external
def multicall(data: DynArray[Bytes[4096], MAX_CALLS]) -> DynArray[Bytes[64], MAX_CALLS]:
    results: DynArray[Bytes[64], MAX_CALLS] = []
    for call: Bytes[4096] in data:
        results.append(raw_call(self, call, max_outsize=64, is_delegate_call=True))
    return results
