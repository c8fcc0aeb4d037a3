"""What to tell the user of a GPU that has no bfloat16 of its own, such as a T4."""

# From Inductor, ptxas, autocast, and libraries that check for themselves.
ERRORS = (
    r"BF16 is not supported|bf16[\w.]*' requires \.target sm_80"
    r"|CUDA Device does not support bfloat16|setup doesn't support bf16/gpu"
)

NO_BFLOAT16 = (
    "This GPU has no bfloat16 of its own: torch emulates it slowly, and Inductor does not compile "
    "it. Use torch.autocast('cuda', torch.float16) with scaler = torch.amp.GradScaler(), and step "
    "with scaler.scale(loss).backward(); scaler.step(opt); scaler.update()."
)
AFTER_A_COMPILE = (
    f"{NO_BFLOAT16} Keep the weights in float32, and first call torch.compiler.reset(), since "
    "Dynamo does not try a skipped function again."
)
