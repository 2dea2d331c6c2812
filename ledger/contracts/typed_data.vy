# pragma version 0.4.3
# EIP-712 digests, and signature recovery as strict as the published contracts'.

DOMAIN_TYPE: constant(bytes32) = keccak256(
    "EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)"
)
HALF_ORDER: constant(uint256) = 57896044618658097711785492504343953926418782139537452191302581570759080747168


@view
def separator(name_hash: bytes32, version_hash: bytes32) -> bytes32:
    return keccak256(abi_encode(DOMAIN_TYPE, name_hash, version_hash, chain.id, self))


@pure
def digest(domain: bytes32, struct_hash: bytes32) -> bytes32:
    return keccak256(concat(x"1901", domain, struct_hash))


@view
def signed_by(signer: address, message: bytes32, signature: Bytes[65]) -> bool:
    if len(signature) != 65 or signer == empty(address):
        return False
    r: uint256 = extract32(signature, 0, output_type=uint256)
    s: uint256 = extract32(signature, 32, output_type=uint256)
    v: uint256 = convert(slice(signature, 64, 1), uint256)
    return s <= HALF_ORDER and ecrecover(message, v, r, s) == signer
