import torch
from torch import nn
from torch.nn import functional as F

# three timelike rotations, three spacelike rotations, nine boosts
ROW = [1, 2, 0, 4, 5, 3, 0, 0, 0, 1, 1, 1, 2, 2, 2]
COL = [2, 0, 1, 5, 3, 4, 3, 4, 5, 3, 4, 5, 3, 4, 5]


class Net(nn.Module):
    def __init__(self, *, ntok, ctx, dim, depth, heads, slots, amp=0.4):
        super().__init__()
        self.slots, self.amp = slots, amp
        self.emb, self.pos = nn.Embedding(ntok, dim), nn.Embedding(ctx, dim)
        nn.init.normal_(self.pos.weight, std=0.1)
        layer = nn.TransformerEncoderLayer(
            dim, heads, 2 * dim, 0.0, batch_first=True, norm_first=True
        )
        self.enc = nn.TransformerEncoder(
            layer, depth, nn.LayerNorm(dim), enable_nested_tensor=False
        )
        self.proj = nn.Linear(dim, 45 * slots)
        self.start = nn.Parameter(torch.randn(slots, 6, 1))
        self.register_buffer("sig", torch.tensor([-1.0] * 3 + [1.0] * 3))
        self.out = nn.Sequential(
            nn.Linear(33 * slots, 2 * dim), nn.SiLU(), nn.Linear(2 * dim, ntok)
        )

    def forward(self, x):
        n, t = x.shape
        mask = nn.Transformer.generate_square_subsequent_mask(t, device=x.device)
        h = self.enc(self.emb(x) + self.pos.weight[:t], mask=mask, is_causal=True)
        z = self.amp * self.proj(h).tanh()
        c = z.view(n, t, 3, self.slots, 15)  # state, query, key
        g = c.new_zeros(n, t, 3, self.slots, 6, 6)
        g[..., ROW, COL] = c
        g[..., COL, ROW] = -self.sig[ROW] * self.sig[COL] * c
        gs, gq, gk = g.unbind(2)

        # exp(gs) = exp(gs / 4) ** 4, Taylor to order 6
        r = eye = torch.eye(6, dtype=g.dtype, device=g.device)
        for i in range(6, 0, -1):
            r = eye + gs @ r / (4 * i)
        r = r @ r
        r = r @ r

        buf, cur = c.new_empty(n, t, self.slots, 6, 1), self.start
        for i in range(t):
            cur = r[:, i] @ cur
            buf[:, i] = cur
        u = buf / buf.norm(dim=-2, keepdim=True)

        q, k, v = (a.squeeze(-1).transpose(1, 2) for a in (gq @ u, gk @ u, u + gk @ u))
        a = F.scaled_dot_product_attention(q * self.sig, k, v, is_causal=True).transpose(1, 2)
        u = u.squeeze(-1)
        f = torch.cat([u, a, u * a * self.sig, c[:, :, 0] / self.amp], -1)
        return {"logits": self.out(f.flatten(2)), "coef": z, "path": buf.squeeze(-1)}


def restore(file):
    blob = torch.load(file, map_location="cpu", weights_only=True)
    net = Net(**blob["config"])
    net.load_state_dict(blob["weights"])
    return net.eval().requires_grad_(False)
