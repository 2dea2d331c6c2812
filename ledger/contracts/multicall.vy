# pragma version 0.4.3
# The one call of Multicall3 that x402's facilitators make, to read several values at once.

struct Call:
    target: address
    callData: Bytes[1024]

struct Result:
    success: bool
    returnData: Bytes[256]


@external
@payable
def tryAggregate(requireSuccess: bool, calls: DynArray[Call, 16]) -> DynArray[Result, 16]:
    results: DynArray[Result, 16] = []
    for call: Call in calls:
        success: bool = False
        answer: Bytes[256] = b""
        success, answer = raw_call(call.target, call.callData, max_outsize=256, revert_on_failure=False)
        assert success or not requireSuccess, "a call failed"
        results.append(Result(success=success, returnData=answer))
    return results
