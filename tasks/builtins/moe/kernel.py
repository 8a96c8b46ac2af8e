"""The kernel that is tuned when there is no engine. Its parameters have the engines' names, to share a launch."""

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def fused_moe_kernel(  # type: ignore[no-untyped-def]
    a_ptr, b_ptr, c_ptr, a_scale_ptr, b_scale_ptr,
    topk_weights_ptr, sorted_token_ids_ptr, expert_ids_ptr, num_tokens_post_padded_ptr,
    N, K, EM, num_valid_tokens, stride_asm, stride_bse, stride_bsn,
    group_n: tl.constexpr, group_k: tl.constexpr, per_channel_quant: tl.constexpr, use_fp8_w8a8: tl.constexpr,
    BLOCK_SIZE_M: tl.constexpr, BLOCK_SIZE_N: tl.constexpr, BLOCK_SIZE_K: tl.constexpr, GROUP_SIZE_M: tl.constexpr,
    MUL_ROUTED_WEIGHT: tl.constexpr, top_k: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(N, BLOCK_SIZE_N)
    program = tl.program_id(0)
    block, tile = tl.swizzle2d(program // across, program % across, tl.cdiv(EM, BLOCK_SIZE_M), across, GROUP_SIZE_M)
    if block * BLOCK_SIZE_M < tl.load(num_tokens_post_padded_ptr):
        pairs = tl.load(sorted_token_ids_ptr + block * BLOCK_SIZE_M + tl.arange(0, BLOCK_SIZE_M)).to(tl.int64)
        is_pair = pairs < num_valid_tokens
        rows = tl.where(is_pair, pairs // top_k, 0)
        columns = tile * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N)
        expert = tl.load(expert_ids_ptr + block).to(tl.int64)
        total = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), tl.float32)
        if expert >= 0:
            read = columns % N
            steps = tl.arange(0, BLOCK_SIZE_K)
            x_ptrs = a_ptr + rows[:, None] * K + steps[None, :]
            w_ptrs = b_ptr + (expert * N + read[None, :]) * K + steps[:, None]
            for start in range(0, K, BLOCK_SIZE_K):
                x = tl.load(x_ptrs + start, mask=steps[None, :] < K - start, other=0.0)
                w = tl.load(w_ptrs + start, mask=steps[:, None] < K - start, other=0.0)
                if group_k > 0:
                    x_scales = tl.load(a_scale_ptr + rows * stride_asm + start // group_k)
                    w_scales = tl.load(
                        b_scale_ptr + expert * stride_bse + read // group_n * stride_bsn + start // group_k
                    )
                    total += tl.dot(x, w) * x_scales[:, None] * w_scales[None, :]
                else:
                    total = tl.dot(x, w, total)
            if per_channel_quant:
                total *= tl.load(a_scale_ptr + rows)[:, None] * tl.load(b_scale_ptr + expert * N + read)[None, :]
            elif use_fp8_w8a8 and group_k == 0:
                total *= tl.load(a_scale_ptr) * tl.load(b_scale_ptr + expert)
            if MUL_ROUTED_WEIGHT:
                total *= tl.load(topk_weights_ptr + pairs, mask=is_pair, other=0.0)[:, None]
        is_stored = is_pair[:, None] & (columns[None, :] < N)
        tl.store(c_ptr + pairs[:, None] * N + columns[None, :], total.to(c_ptr.dtype.element_ty), mask=is_stored)
