"""Operator-only LM, v2.

    ids -> emitter -> (Bs, Bq, Bk) -> scan / eta-attention / memories -> grade tower -> logits

Nothing after the emitter sees ids or the emitter's hidden state. Bs drives the scan, and it also
goes straight to the tower and the tape. ablate_ops=True therefore removes more than the scan;
use scan_override="identity" for the scan by itself.

Running notes
  r03  separate q/k operator heads. Sharing them (share_qk) was worse, flag kept for old runs.
  r05  tanh cap on the coefficients, with a lower cap on boosts. No more NaNs in the scan.
  r06  state renormalised each step. "eta" norm blows up near the light cone, use "l2".
  r08  grade tower. Grade 4 and the commutator term did nothing measurable.
  r11  wedge memory.
  r12  doubling scan. Same answer as the loop, only pays on a GPU.
  r14  tape. Off unless the caller asks (use_tape=True), so old evals keep their numbers.
  r15  auxiliary next-operator head removed. Checkpoints still carry it, hence strict=False.
  r17  pinned tape slots for the chat stage.

Config defaults are those of the oldest run that still has to load. Trust the checkpoint's config.
"""

import math
from dataclasses import asdict, dataclass, fields

import so33
import torch
import torch.nn.functional as F
from model import Block, RMSNorm
from t3v3_wedge_memory import WedgeMemory
from tape_memory import TapeMemory
from torch import nn
from wedge import GRADE_DIM, simplicity, wedge

NG = so33.N_GEN

# old name -> current name
_CFG_ALIASES = {"n_embd": "d_model", "block_size": "seq_len", "use_t3_memory": "use_wedge_memory"}
_KEY_ALIASES = {"t3mem.": "wedge_mem.", "out_head.": "lm_head."}


@dataclass
class OpLMv2Config:
    vocab_size: int = 50257
    seq_len: int = 512

    # emitter
    d_model: int = 768
    n_layers: int = 8
    n_heads: int = 12
    ff_mult: int = 4
    dropout: float = 0.0
    pos_mode: str = "learned"  # learned | rope | none
    rope_base: float = 10000.0
    emb_scale: float = 1.0
    op_conv: int = 0  # r07: causal depthwise conv ahead of the heads
    op_head_init: float = 0.0  # std; 0 keeps torch's own init
    freeze_layers: int = 0

    # operators
    n_blocks: int = 32
    share_qk: bool = False
    op_squash: str = "none"  # none | tanh | norm
    op_cap: float = 1.0
    boost_cap: float = 1.0  # relative to op_cap
    compact_only: bool = False  # so(3) x so(3) control
    op_noise: float = 0.0  # training only
    op_block_drop: float = 0.0  # training only
    op_levels: int = 0  # straight-through rounding; 0 is off
    rotor_mode: str = "expm"  # expm | taylor | cayley

    # scan
    scan_impl: str = "loop"  # loop | doubling
    state_norm: str = "l2"  # l2 | eta | none
    learn_s0: bool = True
    tbptt: int = 0
    state_leak: float = 0.0  # pull towards s0; breaks rewind, loop only
    scan_fp64: bool = False  # from the NaN hunt before r05
    block_mix: bool = False  # r09, no gain

    # eta-attention
    use_eta_attn: bool = True
    attn_metric: str = "eta"  # eta | euclid
    attn_window: int = 0
    attn_alibi: bool = False
    attn_learn_temp: bool = False

    # memories
    use_wedge_memory: bool = False
    wedge_decay: float = 0.9
    wedge_learn_decay: bool = True
    wedge_delta_rule: bool = False
    use_tape_memory: bool = False
    tape_d_key: int = 32
    tape_d_out: int = 32
    tape_window: int = 0
    tape_pinned: int = 0
    tape_topk: int = 0

    # readout
    tower_max_grade: int = 1
    tower_direct_ops: bool = False
    tower_commutator: bool = False
    tower_invariants: bool = False
    d_readout: int = 768
    readout_depth: int = 1
    readout_glu: bool = False
    tie_head: bool = False
    logit_softcap: float = 0.0

    # losses
    label_smoothing: float = 0.0
    op_smooth: float = 0.0
    z_loss: float = 0.0
    op_l2: float = 0.0
    simple_loss: float = 0.0

    def __post_init__(self):
        choices = {
            "pos_mode": ("learned", "rope", "none"),
            "op_squash": ("none", "tanh", "norm"),
            "rotor_mode": ("expm", "taylor", "cayley"),
            "scan_impl": ("loop", "doubling"),
            "state_norm": ("l2", "eta", "none"),
            "attn_metric": ("eta", "euclid"),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name}={getattr(self, name)!r}, expected one of {allowed}")
        if self.scan_impl == "doubling" and (self.state_leak or self.tbptt):
            self.scan_impl = "loop"  # some r12 sweep configs set both

    @classmethod
    def from_dict(cls, d):
        """Checkpoint configs also hold trainer settings. Those are dropped."""
        known = {f.name for f in fields(cls)}
        d = {_CFG_ALIASES.get(k, k): v for k, v in d.items()}
        return cls(**{k: v for k, v in d.items() if k in known})

    def to_dict(self):
        return asdict(self)


class Emitter(nn.Module):
    """Causal transformer with three coefficient heads."""

    def __init__(self, cfg):
        super().__init__()
        self.cfg = cfg
        d, width = cfg.d_model, cfg.n_blocks * NG
        self.tok_emb = nn.Embedding(cfg.vocab_size, d)
        self.pos_emb = nn.Embedding(cfg.seq_len, d) if cfg.pos_mode == "learned" else None
        base = cfg.rope_base if cfg.pos_mode == "rope" else None
        self.layers = nn.ModuleList(
            Block(d, cfg.n_heads, cfg.ff_mult, cfg.dropout, base) for _ in range(cfg.n_layers)
        )
        self.ln_f = RMSNorm(d)
        self.head_s = nn.Linear(d, width)
        self.head_q = nn.Linear(d, width)
        self.head_k = None if cfg.share_qk else nn.Linear(d, width)
        self.conv = nn.Conv1d(d, d, cfg.op_conv, groups=d) if cfg.op_conv else None
        if cfg.op_head_init:
            for head in (self.head_s, self.head_q, self.head_k):
                if head is not None:
                    nn.init.normal_(head.weight, std=cfg.op_head_init)
                    nn.init.zeros_(head.bias)
        for layer in self.layers[: cfg.freeze_layers]:
            layer.requires_grad_(False)
        boost = 0.0 if cfg.compact_only else cfg.boost_cap
        self.register_buffer(
            "cap", cfg.op_cap * torch.where(so33.IS_BOOST, boost, 1.0), persistent=False
        )

    def _shape(self, raw):
        cfg = self.cfg
        c = raw.unflatten(-1, (cfg.n_blocks, NG))
        if cfg.op_squash == "tanh":
            c = torch.tanh(c)
        elif cfg.op_squash == "norm":
            c = c / torch.linalg.vector_norm(c, dim=-1, keepdim=True).clamp(min=1.0)
        if cfg.op_levels:
            c = c + (torch.round(c * cfg.op_levels) / cfg.op_levels - c).detach()
        if self.training and cfg.op_noise:
            c = c + cfg.op_noise * torch.randn_like(c)
        if self.training and cfg.op_block_drop:
            c = c * (torch.rand_like(c[..., :1]) >= cfg.op_block_drop)
        return c * self.cap

    def forward(self, idx):
        h = self.tok_emb(idx) * self.cfg.emb_scale
        if self.pos_emb is not None:
            h = h + self.pos_emb.weight[: idx.shape[1]]
        for layer in self.layers:
            h = layer(h)
        if self.conv is not None:
            h = h + self.conv(F.pad(h.transpose(1, 2), (self.cfg.op_conv - 1, 0))).transpose(1, 2)
        h = self.ln_f(h)
        Bs = self._shape(self.head_s(h))
        Bq = self._shape(self.head_q(h))
        Bk = Bq if self.head_k is None else self._shape(self.head_k(h))
        return Bs, Bq, Bk


class EtaAttention(nn.Module):
    """One head per block. Queries and keys are rotated states; values are plain states."""

    def __init__(self, cfg):
        super().__init__()
        self.cfg = cfg
        log_temp = torch.zeros(cfg.n_blocks, 1, 1)
        if cfg.attn_learn_temp:
            self.log_temp = nn.Parameter(log_temp)
        else:
            self.register_buffer("log_temp", log_temp, persistent=False)
        slopes = 2.0 ** (-8.0 * torch.arange(1, cfg.n_blocks + 1) / cfg.n_blocks)
        self.register_buffer("slopes", slopes.view(-1, 1, 1), persistent=False)

    def forward(self, q, k, v):
        cfg = self.cfg
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if cfg.attn_metric == "eta":
            q = q * so33.ETA.to(q)
        score = q @ k.transpose(-1, -2) * self.log_temp.exp()
        t = torch.arange(q.shape[2], device=q.device)
        age = t[:, None] - t[None, :]
        if cfg.attn_alibi:
            score = score - self.slopes * age
        hidden = age < 0
        if cfg.attn_window:
            hidden = hidden | (age >= cfg.attn_window)
        return (score.masked_fill(hidden, -math.inf).softmax(-1) @ v).transpose(1, 2)


class GradeTower(nn.Module):
    """Per-block features by grade, flattened. It has no parameters."""

    def __init__(self, cfg):
        super().__init__()
        self.cfg = cfg
        per_block = 12 + 6 * cfg.use_wedge_memory + 2 * cfg.tower_invariants
        per_block += NG * (cfg.tower_direct_ops + cfg.tower_commutator)
        per_block += sum(GRADE_DIM[g] for g in range(2, min(cfg.tower_max_grade, 4) + 1))
        self.width = per_block * cfg.n_blocks

    def forward(self, s, ctx, recall, Bs, G):
        cfg = self.cfg
        feats = [s, ctx]
        if cfg.use_wedge_memory:
            feats.append(recall)
        if cfg.tower_invariants:
            feats.append(torch.stack([so33.eta_dot(s, s), so33.eta_dot(s, ctx)], -1))
        if cfg.tower_direct_ops:
            feats.append(Bs)
        if cfg.tower_commutator:
            now = so33.to_omega(Bs, G)
            before = torch.cat([torch.zeros_like(now[:, :1]), now[:, :-1]], 1)
            feats.append((now @ before - before @ now).flatten(-2) @ G.flatten(1).T / 2)
        if cfg.tower_max_grade >= 2:
            plane = wedge(s, ctx)
            feats.append(plane)
            if cfg.tower_max_grade >= 3:
                feats.append(wedge(s, Bs, 1, 2))
            if cfg.tower_max_grade >= 4:
                feats.append(wedge(plane, Bs, 2, 2))
        return torch.cat(feats, -1).flatten(2)


class ReadoutLayer(nn.Module):
    def __init__(self, d, glu):
        super().__init__()
        self.glu = glu
        self.norm = RMSNorm(d)
        self.up = nn.Linear(d, 2 * d)
        self.down = nn.Linear(d if glu else 2 * d, d)

    def forward(self, x):
        u = self.up(self.norm(x))
        if self.glu:
            a, b = u.chunk(2, -1)
            return x + self.down(F.silu(a) * b)
        return x + self.down(F.gelu(u))


class OpLMv2(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        if isinstance(cfg, dict):
            cfg = OpLMv2Config.from_dict(cfg)
        self.cfg = cfg
        self.emitter = Emitter(cfg)
        self.register_buffer("G", so33.make_generators(), persistent=False)

        if cfg.learn_s0:
            self.s0 = nn.Parameter(so33.unit(torch.randn(cfg.n_blocks, 6)))
        else:
            self.register_buffer("s0", torch.eye(6)[5].repeat(cfg.n_blocks, 1))

        self.mix = nn.Parameter(torch.eye(cfg.n_blocks)) if cfg.block_mix else None
        self.eta_attn = EtaAttention(cfg) if cfg.use_eta_attn else None
        self.wedge_mem = None
        if cfg.use_wedge_memory:
            self.wedge_mem = WedgeMemory(
                cfg.n_blocks,
                decay=cfg.wedge_decay,
                learn_decay=cfg.wedge_learn_decay,
                delta_rule=cfg.wedge_delta_rule,
                eta_read=cfg.attn_metric == "eta",
            )
        self.tape = None
        if cfg.use_tape_memory:
            self.tape = TapeMemory(
                cfg.n_blocks * NG, cfg.tape_d_key, cfg.tape_d_out, cfg.tape_window, cfg.tape_pinned
            )
            self.tape_proj = nn.Linear(cfg.tape_d_out, cfg.d_readout, bias=False)

        self.tower = GradeTower(cfg)
        self.read_in = nn.Linear(self.tower.width, cfg.d_readout)
        self.read_layers = nn.ModuleList(
            ReadoutLayer(cfg.d_readout, cfg.readout_glu) for _ in range(cfg.readout_depth)
        )
        self.read_norm = RMSNorm(cfg.d_readout)
        self.lm_head = nn.Linear(cfg.d_readout, cfg.vocab_size, bias=False)
        if cfg.tie_head:
            if cfg.d_readout != cfg.d_model:
                raise ValueError("tie_head needs d_readout == d_model")
            self.lm_head.weight = self.emitter.tok_emb.weight

    # ---- scan

    def _renorm(self, s):
        if self.cfg.state_norm == "l2":
            return so33.unit(s, 1e-12)
        if self.cfg.state_norm == "eta":
            return s * torch.rsqrt(so33.eta_dot(s, s).abs().unsqueeze(-1) + 1e-3)
        return s

    def _scan_loop(self, R, s):
        states = []
        for t, Rt in enumerate(R.unbind(1)):
            if self.training and self.cfg.tbptt and t and t % self.cfg.tbptt == 0:
                s = s.detach()
            if self.cfg.state_leak:
                s = s + self.cfg.state_leak * (self.s0 - s)
            s = self._renorm(so33.act(Rt, s))
            states.append(s)
        return torch.stack(states, 1)

    def _scan_doubling(self, R, s):
        P, span = R, 1
        while span < R.shape[1]:
            P = torch.cat([P[:, :span], P[:, span:] @ P[:, :-span]], 1)
            if self.cfg.state_norm == "l2":
                # only the direction survives the renorm, so keep the products in range
                P = P / P.abs().amax((-1, -2), keepdim=True)
            span *= 2
        return self._renorm(so33.act(P, s.unsqueeze(1)))

    def scan(self, Bs, override=None, init_state=None):
        B, T = Bs.shape[:2]
        s = self.s0.expand(B, -1, -1) if init_state is None else init_state
        if override == "identity":
            return self._renorm(s).unsqueeze(1).expand(-1, T, -1, -1)
        if override is not None:
            raise ValueError(f"unknown scan_override {override!r}")
        R = so33.rotor(Bs, self.G, self.cfg.rotor_mode)
        if self.cfg.scan_fp64:
            R, s = R.double(), s.double()
        run = self._scan_doubling if self.cfg.scan_impl == "doubling" else self._scan_loop
        return run(R, s).to(Bs.dtype)

    # ---- operators -> logits

    def assemble(
        self,
        Bs,
        Bq,
        Bk,
        use_tape=False,
        tape_topk=None,
        mem_scale=1.0,
        scan_override=None,
        zero_attn=False,
        init_state=None,
    ):
        cfg = self.cfg
        s = self.scan(Bs, scan_override, init_state)
        if self.mix is not None:
            s = self._renorm(self.mix @ s)

        ctx = recall = torch.zeros_like(s)
        if self.eta_attn is not None or self.wedge_mem is not None:
            q = so33.act(so33.rotor(Bq, self.G, cfg.rotor_mode), s)
            k = so33.act(so33.rotor(Bk, self.G, cfg.rotor_mode), s)
            if self.eta_attn is not None and not zero_attn:
                ctx = self.eta_attn(q, k, s)
            if self.wedge_mem is not None:
                recall = mem_scale * self.wedge_mem(q, k, s)

        x = self.read_in(self.tower(s, ctx, recall, Bs, self.G))
        if use_tape and self.tape is not None:
            topk = cfg.tape_topk if tape_topk is None else tape_topk
            x = x + mem_scale * self.tape_proj(self.tape(Bs, Bq, Bk, topk=topk))
        for layer in self.read_layers:
            x = layer(x)

        logits = self.lm_head(self.read_norm(x))
        if cfg.logit_softcap:
            logits = cfg.logit_softcap * torch.tanh(logits / cfg.logit_softcap)
        return logits, s

    def forward(
        self,
        idx,
        targets=None,
        ablate_ops=False,
        return_ops=False,
        return_state=False,
        op_scale=1.0,
        steer=None,
        keep_blocks=None,
        **readout_kw,
    ):
        """Returns (logits, loss, aux). No targets, no loss. Other keywords go to assemble()."""
        if idx.shape[1] > self.cfg.seq_len:
            raise ValueError(f"{idx.shape[1]} tokens, but the context is {self.cfg.seq_len}")
        Bs, Bq, Bk = self.emitter(idx)
        if op_scale != 1.0:
            Bs = Bs * op_scale
        if steer is not None:
            Bs = Bs + steer
        if keep_blocks is not None:
            mask = Bs.new_zeros(self.cfg.n_blocks, 1)
            mask[list(keep_blocks)] = 1.0
            Bs = Bs * mask
        if ablate_ops:
            Bs = torch.zeros_like(Bs)

        logits, s = self.assemble(Bs, Bq, Bk, **readout_kw)

        aux = {}
        if return_ops:
            aux.update(Bs=Bs, Bq=Bq, Bk=Bk)
        if return_state:
            aux["state"] = s
        loss = None if targets is None else self._loss(logits, targets, Bs)
        return logits, loss, aux

    def _loss(self, logits, targets, Bs):
        cfg = self.cfg
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-100)
        if not self.training:
            return loss
        if cfg.label_smoothing:
            uniform = -logits.log_softmax(-1).mean()
            loss = loss + cfg.label_smoothing * (uniform - loss)
        if cfg.op_smooth and Bs.shape[1] > 1:
            loss = loss + cfg.op_smooth * Bs.diff(dim=1).square().mean()
        if cfg.z_loss:
            loss = loss + cfg.z_loss * logits.logsumexp(-1).square().mean()
        if cfg.op_l2:
            loss = loss + cfg.op_l2 * Bs.square().mean()
        if cfg.simple_loss:
            loss = loss + cfg.simple_loss * simplicity(Bs).mean()
        return loss

    # ---- odds and ends

    @torch.no_grad()
    def generate(self, idx, n_new, temperature=1.0, top_k=0, stop_id=None, **kw):
        # TODO: cache. This reruns the whole window for every token.
        for _ in range(n_new):
            logits = self(idx[:, -self.cfg.seq_len :], **kw)[0][:, -1]
            if temperature <= 0:
                nxt = logits.argmax(-1, keepdim=True)
            else:
                if top_k:
                    logits = logits.masked_fill(
                        logits < logits.topk(top_k).values[:, -1:], -math.inf
                    )
                nxt = torch.multinomial((logits / temperature).softmax(-1), 1)
            idx = torch.cat([idx, nxt], 1)
            if stop_id is not None and bool((nxt == stop_id).all()):
                break
        return idx

    @torch.no_grad()
    def diagnostics(self, idx):
        Bs = self.emitter(idx)[0]
        s = self.scan(Bs)
        energy = Bs.square()
        return {
            "op_rms": energy.mean().sqrt().item(),
            "boost_share": (energy[..., so33.IS_BOOST].sum() / energy.sum()).item(),
            "group_error": so33.group_error(so33.rotor(Bs, self.G, self.cfg.rotor_mode)).item(),
            "near_null": (so33.eta_dot(s, s).abs() < 0.05).float().mean().item(),
        }

    def param_groups(self, lr, weight_decay=0.1, memory_lr_mult=1.0):
        """For AdamW. The memories were added to a trained model and wanted a higher rate."""
        groups = {}
        for name, p in self.named_parameters():
            if not p.requires_grad:
                continue
            mult = memory_lr_mult if name.startswith(("wedge_mem", "tape")) else 1.0
            decay = weight_decay if p.ndim == 2 and name.endswith("weight") else 0.0
            groups.setdefault((mult, decay), []).append(p)
        return [{"params": ps, "lr": lr * m, "weight_decay": wd} for (m, wd), ps in groups.items()]

    def n_params(self, non_embedding=False):
        skip = ("emitter.tok_emb", "emitter.pos_emb", "lm_head") if non_embedding else ()
        return sum(p.numel() for name, p in self.named_parameters() if not name.startswith(skip))


def clean_state_dict(sd):
    out = {}
    for key, value in sd.items():
        key = key.removeprefix("module.").removeprefix("_orig_mod.")
        for old, new in _KEY_ALIASES.items():
            if key.startswith(old):
                key = new + key[len(old) :]
        out[key] = value
    return out


def load_checkpoint(path, device="cpu", verbose=False, **overrides):
    ck = torch.load(path, map_location="cpu", weights_only=True)
    model = OpLMv2(OpLMv2Config.from_dict({**ck["config"], **overrides}))
    sd = ck.get("model_state") or ck.get("model") or ck["state_dict"]
    missing, unexpected = model.load_state_dict(clean_state_dict(sd), strict=False)
    if verbose:
        print(f"[load] missing={missing} unexpected={unexpected}")
    return model.to(device).eval(), ck.get("step", -1)
