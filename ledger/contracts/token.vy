# pragma version 0.4.3
# Play money: an ERC-20 with EIP-3009's authorizations. Anyone can mint it, pause it or block an address.
# It refuses what USDC refuses, in the same words, and takes no signature from an address that has code.

import typed_data

event Transfer:
    sender: indexed(address)
    receiver: indexed(address)
    value: uint256

event Approval:
    owner: indexed(address)
    spender: indexed(address)
    value: uint256

event AuthorizationUsed:
    authorizer: indexed(address)
    nonce: indexed(bytes32)

name: public(constant(String[16])) = "Devnet USDC"
symbol: public(constant(String[8])) = "USDC"
version: public(constant(String[1])) = "2"
decimals: public(constant(uint8)) = 6

RECEIVE_TYPE: constant(bytes32) = keccak256(
    "ReceiveWithAuthorization(address from,address to,uint256 value,uint256 validAfter,uint256 validBefore,bytes32 nonce)"
)
TRANSFER_TYPE: constant(bytes32) = keccak256(
    "TransferWithAuthorization(address from,address to,uint256 value,uint256 validAfter,uint256 validBefore,bytes32 nonce)"
)

paused: public(bool)
isBlacklisted: public(HashMap[address, bool])
totalSupply: public(uint256)
balanceOf: public(HashMap[address, uint256])
allowance: public(HashMap[address, HashMap[address, uint256]])
authorizationState: public(HashMap[address, HashMap[bytes32, bool]])


@view
def _domain() -> bytes32:
    return typed_data.separator(keccak256(name), keccak256(version))


def _move(owner: address, to: address, amount: uint256):
    assert not self.paused, "Pausable: paused"
    assert not (self.isBlacklisted[owner] or self.isBlacklisted[to]), "Blacklistable: account is blacklisted"
    assert self.balanceOf[owner] >= amount, "ERC20: transfer amount exceeds balance"
    self.balanceOf[owner] -= amount
    self.balanceOf[to] += amount
    log Transfer(sender=owner, receiver=to, value=amount)


def _move_as_signed(
    kind: bytes32,
    owner: address,
    to: address,
    amount: uint256,
    validAfter: uint256,
    validBefore: uint256,
    nonce: bytes32,
    signature: Bytes[65],
):
    assert validAfter < block.timestamp, "FiatTokenV2: authorization is not yet valid"
    assert block.timestamp < validBefore, "FiatTokenV2: authorization is expired"
    assert not self.authorizationState[owner][nonce], "FiatTokenV2: authorization is used or canceled"
    fields: bytes32 = keccak256(abi_encode(kind, owner, to, amount, validAfter, validBefore, nonce))
    is_signed: bool = typed_data.signed_by(owner, typed_data.digest(self._domain(), fields), signature)
    assert is_signed and not owner.is_contract, "FiatTokenV2: invalid signature"
    self.authorizationState[owner][nonce] = True
    log AuthorizationUsed(authorizer=owner, nonce=nonce)
    self._move(owner, to, amount)


@external
@view
def DOMAIN_SEPARATOR() -> bytes32:
    return self._domain()


@external
def setPaused(paused: bool):
    self.paused = paused


@external
def setBlacklisted(account: address, listed: bool):
    self.isBlacklisted[account] = listed


@external
def mint(to: address, amount: uint256):
    self.totalSupply += amount
    self.balanceOf[to] += amount
    log Transfer(sender=empty(address), receiver=to, value=amount)


@external
def transfer(to: address, amount: uint256) -> bool:
    self._move(msg.sender, to, amount)
    return True


@external
def approve(spender: address, amount: uint256) -> bool:
    self.allowance[msg.sender][spender] = amount
    log Approval(owner=msg.sender, spender=spender, value=amount)
    return True


@external
def transferFrom(owner: address, to: address, amount: uint256) -> bool:
    self.allowance[owner][msg.sender] -= amount
    self._move(owner, to, amount)
    return True


@external
def receiveWithAuthorization(
    owner: address,
    to: address,
    amount: uint256,
    validAfter: uint256,
    validBefore: uint256,
    nonce: bytes32,
    signature: Bytes[65],
):
    assert msg.sender == to, "only the payee may submit"
    self._move_as_signed(RECEIVE_TYPE, owner, to, amount, validAfter, validBefore, nonce, signature)


@external
def transferWithAuthorization(
    owner: address,
    to: address,
    amount: uint256,
    validAfter: uint256,
    validBefore: uint256,
    nonce: bytes32,
    v: uint8,
    r: bytes32,
    s: bytes32,
):
    signature: Bytes[65] = concat(r, s, convert(v, bytes1))
    self._move_as_signed(TRANSFER_TYPE, owner, to, amount, validAfter, validBefore, nonce, signature)
