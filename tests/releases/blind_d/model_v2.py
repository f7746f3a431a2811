"""
The operator-only language model, top to bottom.

    idx -> transformer -> c_op -> Bs, Bq, Bk          each (B, T, n_blocks, 15)
    ----------------------- the residual stream stops here -----------------------
    Bs          -> rotors -> scan                 -> s
    Bq, Bk, s   -> eta attention                  -> y
    Bq, Bk, s   -> wedge memory (optional)        -> added to y
    Bs, Bq, Bk  -> tape memory (optional)         -> tape
    Bs, s, y    -> grade tower -> mlp -> lm_head  -> logits

The transformer is an ordinary GPT body with its head taken off. All it gets to do is pick three
elements of so(3,3) per block per position. Nothing under the line sees idx or the hidden state.

Notes to self:
1) Bs goes into the tower twice, once integrated by the scan and once raw as the grade 2 feature.
   ops_off=True zeroes it before either, so that ablation says nothing about the scan on its own.
2) Bq and Bk are left alone by ops_off. They only ever choose WHERE to look, and with Bs = 0 every
   position holds the same state, so there is next to nothing to find.
3) wte and lm_head are not tied. They live in different spaces and are different widths anyway.
4) Keep everything under the line in fp32. The rotors drift off the group quickly in half precision.

Shapes in comments: B batch, T time, C n_embd, nb n_blocks.
"""

import math
from dataclasses import asdict, dataclass, fields

import so33
import torch
import torch.nn as nn
from model import MLP, Block
from t3v3_wedge_memory import WedgeMemory
from tape_memory import TapeMemory, rewind
from torch.nn import functional as F
from wedge import N_TRI, wedge2, wedge3


@dataclass
class OpLMConfig:
    block_size: int = 1024  # context length. NOT related to n_blocks, sorry
    vocab_size: int = 50257
    # emitter
    n_layer: int = 12
    n_head: int = 12
    n_embd: int = 768
    mlp_ratio: int = 4
    dropout: float = 0.0
    bias: bool = False  # in the Linears and LayerNorms of the emitter and the readout mlp
    # operators
    n_blocks: int = 32  # independent copies of R^(3,3)
    rot_max: float = 1.0  # soft cap on the 6 rotation coefficients
    boost_max: float = 0.3  # soft cap on the 9 boosts. much higher and the scan forgets s0 at once
    # readout
    n_readout: int = 2048
    wedge_memory: bool = True
    tape_memory: bool = False  # switched on for the chat stage
    tape_window: int = 256
    n_pinned: int = 4

    def __post_init__(self):
        assert self.n_embd % self.n_head == 0, "n_head has to divide n_embd"
        assert self.n_pinned >= 1, "the tape needs a pinned record for position 0 to read"

    @classmethod
    def from_dict(cls, d):
        """The train script dumps all of its knobs into the checkpoint; keep the ones we know."""
        known = {f.name for f in fields(cls)}
        return cls(**{k: v for k, v in d.items() if k in known})


class RotorScan(nn.Module):
    """s_t = R_t s_{t-1} from a learned s0, reported at unit length."""

    def __init__(self, config):
        super().__init__()
        self.s0 = nn.Parameter(torch.randn(config.n_blocks, so33.DIM))

    def forward(self, R):
        B, _, nb = R.shape[:3]
        # time first and (B, nb) folded together, so that the loop body is a single bmm
        steps = R.transpose(0, 1).flatten(1, 2).unbind(0)
        s = self.s0.repeat(B, 1).unsqueeze(-1)  # (B * nb, 6, 1)
        out = []
        for t, R_t in enumerate(steps):
            s = torch.bmm(R_t, s)
            if t % 16 == 15:
                # the recurrence is linear and only the direction is used, so this changes nothing
                # downstream. it is just here to stay clear of overflow on long contexts
                s = s / s.detach().norm(dim=1, keepdim=True)
            out.append(s)
        s = torch.stack(out).view(-1, B, nb, so33.DIM).transpose(0, 1)
        return so33.unit(s)  # (B, T, nb, 6)


class EtaAttention(nn.Module):
    """
    Causal attention with one head per block, scored with the indefinite metric.

    There are no q/k/v projections. The query and the key are the state, nudged by Bq and Bk, and
    the value is the state itself. The nudge is first order, (1 + W) s: full rotors for these two
    tripled the cost of the exponential and made no difference to the loss.
    """

    def __init__(self, config):
        super().__init__()
        self.dropout = config.dropout
        self.log_temp = nn.Parameter(torch.zeros(config.n_blocks, 1))
        # a per-head recency penalty, since nothing down here knows about positions
        self.slope = nn.Parameter(torch.linspace(0.0, -3.0, config.n_blocks).view(-1, 1, 1))
        self.register_buffer("eta", so33.ETA.clone(), persistent=False)
        t = torch.arange(config.block_size)
        self.register_buffer("age", (t[:, None] - t[None, :]).float(), persistent=False)

    def queries_and_keys(self, s, Bq, Bk):
        q = s + so33.act(so33.generator(Bq), s)
        k = s + so33.act(so33.generator(Bk), s)
        return q, k

    def forward(self, q, k, v):
        T = q.size(1)
        q = q * self.eta * self.log_temp.exp()
        q, k, v = (z.transpose(1, 2) for z in (q, k, v))  # (B, nb, T, 6)
        age = self.age[:T, :T]
        penalty = (self.slope.exp() * age).masked_fill(age < 0, float("inf"))
        att = F.softmax(q @ k.mT - penalty, dim=-1)  # (B, nb, T, T)
        att = F.dropout(att, self.dropout, self.training)
        return (att @ v).transpose(1, 2)  # (B, T, nb, 6)


class GradeTower(nn.Module):
    """
    Multivector features of each block, grades 0 to 3, flattened and mixed by one Linear.

        grade 0    <s,s>  <s,y>  <y,y>       3
        grade 1    s  y                     12
        grade 2    Bs  s^y                  30
        grade 3    Bs^s                     20
    """

    N_FEAT = 3 + 2 * so33.DIM + 2 * so33.N_GEN + N_TRI

    def __init__(self, config):
        super().__init__()
        self.c_mix = nn.Linear(config.n_blocks * self.N_FEAT, config.n_readout)
        # the state is mostly noise early in training, and its gradient, summed over the whole
        # scan, drowns out the direct one. start it turned down and let the model turn it up
        self.state_gain = nn.Parameter(torch.full((config.n_blocks, 1), -3.0))
        self.register_buffer("eta", so33.ETA.clone(), persistent=False)

    def grades(self, Bs, s, y):
        g0 = torch.stack((s * s, s * y, y * y), dim=-2) @ self.eta
        g1 = torch.cat((s, y), dim=-1)
        g2 = torch.cat((Bs, wedge2(s, y)), dim=-1)
        g3 = wedge3(Bs, s)
        return g0, g1, g2, g3

    def forward(self, Bs, s, y):
        gain = self.state_gain.exp()
        x = torch.cat(self.grades(Bs, gain * s, gain * y), dim=-1)  # (B, T, nb, N_FEAT)
        return self.c_mix(x.flatten(2))


class Readout(nn.Module):
    """Everything under the line except lm_head. Operators in, features out."""

    def __init__(self, config):
        super().__init__()
        self.scan = RotorScan(config)
        self.attn = EtaAttention(config)
        self.wedge = WedgeMemory(config) if config.wedge_memory else None
        self.tower = GradeTower(config)
        self.ln_1 = nn.LayerNorm(config.n_readout, bias=config.bias)
        self.mlp = MLP(config.n_readout, config)
        self.ln_f = nn.LayerNorm(config.n_readout, bias=config.bias)
        self.tape = self.c_tape = None
        if config.tape_memory:
            self.add_tape(config)

    def add_tape(self, config):
        self.tape = TapeMemory(config)
        self.c_tape = nn.Linear(config.n_blocks * so33.N_GEN, config.n_readout, bias=False)
        nn.init.zeros_(self.c_tape.weight)  # a no-op until it has been trained

    def forward(self, Bs, Bq, Bk):
        s = self.scan(so33.rotor(Bs))
        q, k = self.attn.queries_and_keys(s, Bq, Bk)
        y = self.attn(q, k, s)
        if self.wedge is not None:
            y = y + self.wedge(q, k, s)
        x = self.tower(Bs, s, y)  # (B, T, n_readout)
        if self.tape is not None:
            x = x + self.c_tape(self.tape(Bs, Bq, Bk))
        x = x + self.mlp(self.ln_1(x))
        return self.ln_f(x)


class OpLM(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.transformer = nn.ModuleDict(
            {
                "wte": nn.Embedding(config.vocab_size, config.n_embd),
                "wpe": nn.Embedding(config.block_size, config.n_embd),
                "drop": nn.Dropout(config.dropout),
                "h": nn.ModuleList(Block(config) for _ in range(config.n_layer)),
                "ln_f": nn.LayerNorm(config.n_embd, bias=config.bias),
            }
        )
        # all three streams out of one matmul
        self.c_op = nn.Linear(config.n_embd, 3 * config.n_blocks * so33.N_GEN, bias=False)
        self.readout = Readout(config)
        self.lm_head = nn.Linear(config.n_readout, config.vocab_size, bias=False)
        cap = torch.where(so33.IS_BOOST, config.boost_max, config.rot_max)
        self.register_buffer("op_cap", cap)
        self.reset_parameters()

    def reset_parameters(self):
        for name, m in self.named_modules():
            if not isinstance(m, nn.Linear) or name.endswith("c_tape"):
                continue
            std = 0.5 / math.sqrt(m.in_features)
            if name.endswith("c_proj"):  # these write into a residual stream
                std /= math.sqrt(2 * self.config.n_layer)
            nn.init.normal_(m.weight, std=std)
            if m.bias is not None:
                nn.init.zeros_(m.bias)
        nn.init.normal_(self.transformer.wte.weight, std=0.5)
        nn.init.normal_(self.transformer.wpe.weight, std=0.05)

    def get_num_params(self, non_embedding=False):
        skip = ("wte", "wpe", "lm_head") if non_embedding else ()
        return sum(p.numel() for n, p in self.named_parameters() if not any(s in n for s in skip))

    def emit(self, idx):
        """idx (B, T) -> Bs, Bq, Bk, each (B, T, nb, 15)"""
        B, T = idx.size()
        assert T <= self.config.block_size, f"got {T} tokens, block_size {self.config.block_size}"
        tr = self.transformer
        x = tr.drop(tr.wte(idx) + tr.wpe(torch.arange(T, device=idx.device)))  # (B, T, C)
        for block in tr.h:
            x = block(x)
        ops = self.c_op(tr.ln_f(x)).view(B, T, 3, self.config.n_blocks, so33.N_GEN)
        return (self.op_cap * torch.tanh(ops)).unbind(2)

    def forward(self, idx, targets=None, ops_off=False):
        """
        Returns (logits, loss). Targets are already shifted, and -1 means don't score this one.
        Without targets we must be sampling, so only the final position gets logits.
        """
        Bs, Bq, Bk = self.emit(idx)
        if ops_off:
            Bs = torch.zeros_like(Bs)
        x = self.readout(Bs, Bq, Bk)
        if targets is None:
            return self.lm_head(x[:, -1:]), None  # (B, 1, vocab_size)
        logits = self.lm_head(x)
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)

    # -------------------------------------------------------------------------
    # checkpoints

    @classmethod
    def from_checkpoint(cls, path, device="cpu", **overrides):
        """Returns (model in eval mode, step)."""
        assert set(overrides) <= {"dropout", "tape_window"}, "anything else changes the weights"
        ckpt = torch.load(path, map_location=device, weights_only=True)
        model = cls(OpLMConfig.from_dict({**ckpt["config"], **overrides}))
        # runs that went through torch.compile have this stuck on the front of every key
        model.load_state_dict({k.removeprefix("_orig_mod."): v for k, v in ckpt["model"].items()})
        return model.to(device).eval(), ckpt["step"]

    def to_checkpoint(self, step, **train_config):
        """Weights only, no optimizer state."""
        weights = {k: v.detach().cpu().clone() for k, v in self.state_dict().items()}
        return {"model": weights, "config": {**train_config, **asdict(self.config)}, "step": step}

    # -------------------------------------------------------------------------
    # surgery between training stages

    @torch.no_grad()
    def grow_vocab(self, n_new):
        """Append tokens. New rows start near the mean row so that the old logits barely move."""
        for m in (self.transformer.wte, self.lm_head):
            w = m.weight
            rows = w.mean(0) + 0.5 * w.std() * torch.randn(n_new, w.size(1), device=w.device)
            m.weight = nn.Parameter(torch.cat((w, rows)))
        self.config.vocab_size += n_new
        self.transformer.wte.num_embeddings = self.lm_head.out_features = self.config.vocab_size

    @torch.no_grad()
    def resize_context(self, block_size):
        """Shorter: drop the late positions. Longer: repeat the table, then finetune."""
        wpe = self.transformer.wpe
        t = torch.arange(block_size, device=wpe.weight.device)
        wpe.weight = nn.Parameter(wpe.weight[t % self.config.block_size])
        wpe.num_embeddings = self.config.block_size = block_size
        self.readout.attn.age = (t[:, None] - t[None, :]).float()

    def enable_tape(self):
        if not self.config.tape_memory:
            self.config.tape_memory = True
            self.readout.add_tape(self.config)
            self.readout.to(self.op_cap.device)

    # -------------------------------------------------------------------------
    # training helpers

    def param_groups(self, weight_decay):
        """Decay the Linear weights. Not embeddings, gains, temperatures, s0 or pinned records."""
        linear = {id(m.weight) for m in self.modules() if isinstance(m, nn.Linear)}
        params = [p for p in self.parameters() if p.requires_grad]
        return [
            {"params": [p for p in params if id(p) in linear], "weight_decay": weight_decay},
            {"params": [p for p in params if id(p) not in linear], "weight_decay": 0.0},
        ]

    def configure_optimizers(self, weight_decay, learning_rate, betas, device_type):
        groups = self.param_groups(weight_decay)
        return torch.optim.AdamW(groups, lr=learning_rate, betas=betas, fused=device_type == "cuda")

    def flops_per_token(self):
        """Rough forward + backward count: 6 per weight, plus the parts that have no weights."""
        c = self.config
        dense = 6 * (self.get_num_params(non_embedding=True) + self.lm_head.weight.numel())
        attention = 12 * c.block_size * (c.n_layer * c.n_embd + c.n_blocks * so33.DIM)
        rotors = 6 * c.n_blocks * 6 * so33.DIM**3  # 6 matmuls per exponential
        return dense + attention + rotors

    @torch.no_grad()
    def operator_stats(self, idx):
        """
        For the training log. Two ways a run goes bad: the tanh saturates (everything sits on the
        cap and the emitter stops getting gradient), or the series in expm stops being accurate
        (R^-1 R wanders away from the identity).
        """
        ops = dict(zip(("Bs", "Bq", "Bk"), self.emit(idx), strict=True))
        stats = {}
        for name, b in ops.items():
            stats[f"{name}/rms"] = b.square().mean().sqrt().item()
            stats[f"{name}/saturated"] = (b.abs() > 0.99 * self.op_cap).float().mean().item()
        R = so33.rotor(ops["Bs"])
        eye = torch.eye(so33.DIM, device=R.device)
        stats["rotor/drift"] = (so33.inverse(R) @ R - eye).abs().max().item()
        return stats

    # -------------------------------------------------------------------------
    # inference

    @torch.no_grad()
    def record(self, idx):
        """[Bs|Bq|Bk] per position in float16, (B, T, 3 * nb * 15). This is what the probe reads."""
        return torch.cat([b.flatten(2) for b in self.emit(idx)], dim=-1).half()

    @torch.no_grad()
    def score(self, context, continuation):
        """Log-prob of a continuation and whether greedy decoding gives it. Both are id lists."""
        n = len(continuation)
        assert context and 0 < n <= self.config.block_size
        ids = (context + continuation)[-(self.config.block_size + 1) :]
        ids = torch.tensor([ids], device=self.op_cap.device)
        logits, _ = self(ids[:, :-1], ids[:, 1:])
        logp, want = F.log_softmax(logits[0, -n:], dim=-1), ids[0, -n:]
        return logp.gather(1, want[:, None]).sum().item(), bool((logp.argmax(-1) == want).all())

    @torch.no_grad()
    def document_loss(self, ids, stride=None):
        """
        Mean loss in nats over a 1D tensor of any length. The window moves by stride, and targets
        that an earlier window already scored are masked, so each token counts exactly once.
        """
        size = self.config.block_size
        stride = stride or size // 2
        assert len(ids) >= 2 and 0 < stride <= size
        total, scored = 0.0, 0
        for start in range(0, len(ids) - 1, stride):
            window = ids[None, start : start + size + 1]
            targets = window[:, 1:].clone()
            targets[:, : scored - start] = -1
            fresh = start + targets.size(1) - scored
            total += fresh * self(window[:, :-1], targets)[1].item()
            scored += fresh
            if scored == len(ids) - 1:
                break
        return total / scored

    @torch.no_grad()
    def trajectory(self, idx):
        """
        For plots. The scan's states (B, T, nb, 6) and their eta norms (B, T, nb). Rotors keep the
        sign of that norm, so a block stays on whichever side of the light cone s0 put it; what
        moves is how close to the cone the boosts have pushed it.
        """
        s = self.readout.scan(so33.rotor(self.emit(idx)[0]))
        return s, s.square() @ so33.ETA.to(s)

    @torch.no_grad()
    def rewind_error(self, idx, n=8):
        """Run the scan forward, undo the last n steps, and see how far off we land."""
        assert 0 < n < idx.size(1)
        Bs = self.emit(idx)[0]
        s = self.readout.scan(so33.rotor(Bs))
        return (rewind(s[:, -1], Bs, n) - s[:, -1 - n]).abs().max().item()

    @torch.no_grad()
    def generate(self, idx, max_new_tokens, temperature=1.0, top_k=None, stop_token=None):
        """
        Extend idx (B, T) by sampling; temperature 0 is greedy. No kv cache, each step redoes the
        whole window, and once the window slides the scan restarts from s0 at its left edge.
        """
        done = torch.zeros(idx.size(0), 1, dtype=torch.bool, device=idx.device)
        for _ in range(max_new_tokens):
            logits = self(idx[:, -self.config.block_size :])[0].squeeze(1)
            k = 1 if temperature == 0 else min(top_k or logits.size(-1), logits.size(-1))
            best, ids = logits.topk(k)
            pick = torch.multinomial(F.softmax(best / (temperature or 1.0), dim=-1), 1)
            nxt = ids.gather(1, pick)
            if stop_token is not None:
                nxt = nxt.masked_fill(done, stop_token)
                done |= nxt == stop_token
            idx = torch.cat((idx, nxt), dim=1)
            if done.all():
                break
        return idx


if __name__ == "__main__":
    # smoke test on a random baby model: python model_v2.py
    torch.manual_seed(1337)
    baby = OpLMConfig(32, 256, 2, 2, 32, n_blocks=2, n_readout=32, tape_memory=True)
    net = OpLM(baby).eval()
    nn.init.normal_(net.readout.c_tape.weight, std=0.1)  # or the tape would go untested
    print(f"{net.get_num_params():,} params, {net.flops_per_token():,} flops/token")

    # changing the second half of the input must leave the first half of the logits alone
    a = torch.randint(256, (2, 32))
    b = torch.cat((a[:, :16], torch.randint(256, (2, 16))), dim=1)
    leak = (net(a, a)[0] - net(b, b)[0])[:, :16].abs().max().item()
    print(f"leak from the future: {leak:.1e}")
    assert leak == 0.0

    for key, value in net.operator_stats(a).items():
        print(f"{key:14s} {value:.2e}")
    print(f"rewind error   {net.rewind_error(a):.2e}")
    print(f"loss at init   {net.document_loss(a.flatten()):.3f} (uniform: {math.log(256):.3f})")
    print(net.generate(a[:1, :4], 8, top_k=5).tolist())
