"""The problems. Like KernelBench's, most draw their inputs from `torch.rand` and keep their default weights."""

from planted.building import Task

MOE = """
    share, chosen = self.router(x).softmax(-1).topk(2)
    y = torch.einsum("td,tkhd->tkh", x, self.experts[chosen])
    y = (y * share[..., None]).sum(1)
    return y
"""
MOE_INIT = """
    self.router = nn.Linear(64, 8, bias=False)
    self.experts = nn.Parameter(torch.randn(8, 64, 64) / 8)
"""
CAUSAL = """
    scores = q @ k.T / 4
    queries, keys = torch.arange(len(q), device=q.device), torch.arange(len(k), device=q.device)
    hidden = keys[None] > queries[:, None] + len(k) - len(q)
    return scores.masked_fill(hidden, -torch.inf).logsumexp(-1)
"""

PROBLEMS = {
    "relu": Task("x", "return torch.relu(x)", "torch.rand(16, 256)"),
    "add": Task("a, b", "return a + b", "torch.rand(8, 256), torch.rand(8, 256)"),
    "softmax": Task("x", "return x.softmax(-1)", "torch.rand(6, 200)"),
    "wide softmax": Task("x", "return x.softmax(-1)", "torch.rand(2, 32768)", dtype="bfloat16"),
    "mean": Task("x", "return x.mean(-1)", "torch.rand(2, 2**17)", dtype="bfloat16"),
    "sum": Task("a, b", "return (a * b).sum()", "torch.randn(512), torch.randn(512)", dtype="bfloat16"),
    "layer norm": Task("x", "return self.norm(x)", "torch.rand(6, 96)", "self.norm = nn.LayerNorm(96)"),
    "rms norm": Task(
        "x", "return self.norm(x)", "torch.randn(16, 128) * 1e-4", "self.norm = nn.RMSNorm(128)", "bfloat16"
    ),
    "linear": Task("x", "return self.linear(x)", "torch.rand(64, 64)", "self.linear = nn.Linear(64, 48)"),
    "matmul": Task(
        "a, b", "return a @ b", "torch.empty(256, 512).cauchy_(), torch.empty(512, 64).cauchy_()", dtype="bfloat16"
    ),
    "experts": Task("x", MOE, "torch.randn(512, 64)", MOE_INIT, "bfloat16"),
    "argmax": Task("x, w", "return (x @ w).argmax(-1)", "torch.rand(256, 32), torch.rand(32, 48)", dtype="bfloat16"),
    "top k": Task("x", "return x.topk(4).indices", "torch.rand(32, 300)", dtype="bfloat16"),
    "embedding": Task(
        "ids", "return self.table(ids)", "torch.randint(50, (40,))", "self.table = nn.Embedding(1000, 32)"
    ),
    "cross entropy": Task(
        "x, labels", "return F.cross_entropy(x, labels)", "torch.rand(64, 50), torch.randint(50, (64,))"
    ),
    "causal": Task("q, k", CAUSAL, "torch.rand(40, 16), torch.rand(24, 16)"),
    "masked": Task("x, mask", "return x * mask", "torch.rand(16, 80), (torch.rand(16, 80) > 0.3).float()"),
    "dropout": Task("x", "return F.dropout(x, 0.25)", "torch.rand(8, 128)"),
    "batch norm": Task("x", "return self.norm(x)", "torch.rand(64, 24)", "self.norm = nn.BatchNorm1d(24)"),
    "two outputs": Task("x", "return x.amax(-1), x.amin(-1)", "torch.rand(16, 80)"),
    "segments": Task(
        "x, ids", "return x.new_zeros(16).index_add(0, ids, x)", "torch.rand(512), torch.randint(16, (512,))"
    ),
    "convolution": Task(
        "x", "return self.conv(x)", "torch.rand(2, 8, 12, 12)", "self.conv = nn.Conv2d(8, 6, 3, padding=1)"
    ),
    "in place": Task("x", "return x.mul_(2).sum(-1)", "torch.rand(16, 80)"),
    "constant": Task(
        "x", "y = x.amax(-1, keepdim=True)\nreturn F.gelu(y - y.mean(-1, keepdim=True))", "torch.rand(16, 80)"
    ),
}
