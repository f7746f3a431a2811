"""cl33-opLM v2: operator emitter + rotor scan + eta-attention + grade tower.

    tokens --emitter--> h --op_head--> Bs, Bq, Bk        each (B, T, n_blocks, 15)
    ------------------------ only the operators cross this line -----------------------
    scan        s_t = unit(exp(Bs_t) s_{t-1})
    attention   q_t = exp(Bq_t) s_t,  k_t = exp(Bk_t) s_t,  v_t = s_t
                o_t = sum_{j<=t} softmax_j(<q_t, k_j>_eta) v_j   (+ memory reads)
    tower       grades 2..6 out of Bs_t, Bs_{t-1}, Bs_{t-2} and s_t
    readout     Linear(LayerNorm([s | o | tower]))       69 features per block

What changed from v1 (model.py)
-------------------------------
v1 read the 6-d state and nothing else, and stalled: one vector per block is too thin
a pipe, and a product of rotors cannot look anything up. v2 adds two more emitted
streams that steer an attention done in the algebra, hands the higher grades to the
readout, and can switch on two memories (t3v3_wedge_memory.py, tape_memory.py).

The invariant
-------------
There is no residual from the emitter to the head and the head is not tied to the
embedding. `emit` is the only method that takes token ids, `assemble` takes operators
and nothing else. Please keep it that way.

Reading the zero_ops control
----------------------------
`zero_ops=True` sets Bs to 0 ahead of `assemble`; Bq and Bk stay as emitted. All rotors
of the scan are then I, each value is s0, and the tower is 0. Note that this removes
TWO routes in one go, the scan and the tower's direct view of Bs. A large ratio says
the operators carry the prediction. It does not say that the recurrence does; for that
question hold the scan still and leave Bs alone (`scan_mode="identity"`).

Precision
---------
The emitter is happy under autocast. Everything below the line runs in fp32, since
matrix_exp and long rotor products fall apart in half precision.
"""

import math
from dataclasses import asdict, dataclass, fields

import torch
import torch.nn as nn
import torch.nn.functional as F
from model import EmitterBlock, init_weights
from so33 import (
    DIM,
    ETA,
    IS_BOOST,
    N_GEN,
    apply_rotor,
    clip_norm,
    eta_dot,
    isometry_error,
    rotor,
    unit,
)
from t3v3_wedge_memory import WedgeMemory
from tape_memory import TapeMemory, rewind
from wedge import GRADE_DIM, GradeTower


@dataclass
class OpEmitV2Config:
    # emitter
    vocab_size: int = 50257
    d_model: int = 768
    n_layers: int = 12
    n_heads: int = 12
    d_ff: int = 3072
    max_seq_len: int = 1024
    dropout: float = 0.0

    # algebra
    n_blocks: int = 32  # copies of R^{3,3}; the record is 3 * n_blocks * 15 wide
    coef_clip: float = 2.0  # soft bound on |B| per block
    boost_scale: float = 0.5  # damps the 9 non-compact generators
    op_init_scale: float = 0.5  # start near the identity rotor

    # readout
    use_eta_attn: bool = True
    use_grade_tower: bool = True
    scan_only: bool = False  # R1 control: the readout gets s and nothing more
    attn_temp_init: float = 1.0

    # memories
    use_wedge_memory: bool = False
    wedge_decay_init: float = 0.9
    use_tape_memory: bool = False
    tape_temp_init: float = 4.0

    # training only
    op_l2: float = 0.0
    z_loss: float = 0.0
    grad_checkpoint: bool = False

    @property
    def record_dim(self):
        return 3 * self.n_blocks * N_GEN


class EtaAttention(nn.Module):
    """Attention with no projection matrices: one head per block, scores in the metric.

    Queries and keys are the state itself, turned by the emitted rotors. Since
    <Rq s, Rk s'>_eta = <s, Rq^-1 Rk s'>_eta, only the relative rotor matters.
    """

    def __init__(self, cfg):
        super().__init__()
        self.log_temp = nn.Parameter(torch.full((cfg.n_blocks,), math.log(cfg.attn_temp_init)))
        self.register_buffer("eta", ETA.clone(), persistent=False)

    def weights(self, q, k):
        """q, k (B, T, nb, 6) -> (B, nb, T, T), lower triangular."""
        T = q.shape[1]
        q = q * self.eta * self.log_temp.exp().unsqueeze(-1)
        scores = torch.einsum("btnd,bjnd->bntj", q, k) / math.sqrt(DIM)
        future = torch.ones(T, T, dtype=torch.bool, device=q.device).triu(1)
        return scores.masked_fill(future, float("-inf")).softmax(-1)

    def forward(self, q, k, v):
        return torch.einsum("bntj,bjnd->btnd", self.weights(q, k), v)


class OpEmitLMv2(nn.Module):
    def __init__(self, cfg: OpEmitV2Config):
        super().__init__()
        self.cfg = cfg
        nb = cfg.n_blocks

        # ---- emitter ----
        self.tok_emb = nn.Embedding(cfg.vocab_size, cfg.d_model)
        self.pos_emb = nn.Embedding(cfg.max_seq_len, cfg.d_model)
        self.drop = nn.Dropout(cfg.dropout)
        self.blocks = nn.ModuleList(EmitterBlock(cfg) for _ in range(cfg.n_layers))
        self.ln_f = nn.LayerNorm(cfg.d_model)
        # one matmul for all three streams, laid out (block, stream, generator)
        self.op_head = nn.Linear(cfg.d_model, nb * 3 * N_GEN)
        gen_scale = torch.where(IS_BOOST, cfg.boost_scale, 1.0)
        self.register_buffer("gen_scale", gen_scale, persistent=False)

        # ---- algebra side ----
        self.s0 = nn.Parameter(torch.randn(nb, DIM))
        full = not cfg.scan_only
        self.eta_attn = EtaAttention(cfg) if full and cfg.use_eta_attn else None
        self.tower = GradeTower() if full and cfg.use_grade_tower else None
        self.wedge_mem = None
        if full and cfg.use_wedge_memory:
            self.wedge_mem = WedgeMemory(nb, decay_init=cfg.wedge_decay_init)
        self.tape_mem = None
        if full and cfg.use_tape_memory:
            self.tape_mem = TapeMemory(nb, temp_init=cfg.tape_temp_init)

        # Memory reads are added into o, not concatenated, so that a memory can be
        # spliced into a trained checkpoint without touching the readout's shape.
        per_block = DIM
        if full:
            per_block += DIM
        if self.tower is not None:
            per_block += GradeTower.out_dim
        self.feat_dim = nb * per_block
        self.read_norm = nn.LayerNorm(self.feat_dim)
        self.readout = nn.Linear(self.feat_dim, cfg.vocab_size)

        self.apply(init_weights)
        with torch.no_grad():
            self.pos_emb.weight.mul_(0.1)
            self.op_head.weight.mul_(cfg.op_init_scale)
            for block in self.blocks:
                block.attn.proj.weight.div_(math.sqrt(8 * cfg.n_layers))
                block.mlp[2].weight.div_(math.sqrt(8 * cfg.n_layers))

    # ------------------------------------------------------------------
    # above the line: tokens -> operators
    # ------------------------------------------------------------------

    def _trunk(self, idx):
        T = idx.shape[1]
        assert self.cfg.max_seq_len >= T, f"T={T} > max_seq_len={self.cfg.max_seq_len}"
        pos = torch.arange(T, device=idx.device)
        h = self.drop(self.tok_emb(idx) + self.pos_emb(pos))
        for block in self.blocks:
            if self.cfg.grad_checkpoint and self.training:
                from torch.utils.checkpoint import checkpoint

                h = checkpoint(block, h, use_reentrant=False)
            else:
                h = block(h)
        return self.ln_f(h)

    def emit(self, idx):
        """idx (B, T) -> Bs, Bq, Bk, each (B, T, n_blocks, 15), fp32, already bounded."""
        B, T = idx.shape
        raw = self.op_head(self._trunk(idx)).float()
        raw = raw.view(B, T, self.cfg.n_blocks, 3, N_GEN)
        coefs = clip_norm(raw * self.gen_scale, self.cfg.coef_clip)
        return coefs[..., 0, :], coefs[..., 1, :], coefs[..., 2, :]

    # ------------------------------------------------------------------
    # below the line: operators -> logits
    # ------------------------------------------------------------------

    def initial_state(self, batch):
        return unit(self.s0.float()).expand(batch, -1, -1)

    def scan(self, R, s_init=None):
        """R (B, T, nb, 6, 6) -> states (B, T, nb, 6).

        Sequential on purpose. A parallel prefix product overflows at T ~ 200 on the
        boosts; renormalising the vector each step does not, and as the renorm is only
        a positive scale the path can still be inverted exactly.
        """
        s = self.initial_state(R.shape[0]) if s_init is None else s_init
        states = []
        for R_t in R.unbind(1):
            s = unit(apply_rotor(R_t, s))
            states.append(s)
        return torch.stack(states, dim=1)

    def _mix(self, s, R, Bq, Bk):
        """Everything that looks back in time other than the scan. -> (B, T, nb, 6)."""
        o = torch.zeros_like(s)
        if self.eta_attn is not None or self.wedge_mem is not None:
            q = apply_rotor(rotor(Bq), s)
            k = apply_rotor(rotor(Bk), s)
            if self.eta_attn is not None:
                o = o + self.eta_attn(q, k, s)
            if self.wedge_mem is not None:
                o = o + self.wedge_mem(q, k, s)
        if self.tape_mem is not None:
            o = o + self.tape_mem(Bq, Bk, R, s)
        return o

    def assemble(self, Bs, Bq, Bk, scan_mode="full"):
        """Operators -> (features (B, T, feat_dim), states (B, T, nb, 6)).

        scan_mode "identity" holds the state at s0 while the tower still sees Bs
        (the R2 control).
        """
        B, T = Bs.shape[:2]
        with torch.autocast(Bs.device.type, enabled=False):
            Bs, Bq, Bk = Bs.float(), Bq.float(), Bk.float()
            R = rotor(Bs)
            if scan_mode == "full":
                s = self.scan(R)
            elif scan_mode == "identity":
                s = self.initial_state(B).unsqueeze(1).expand(-1, T, -1, -1)
            else:
                raise ValueError(f"unknown scan_mode {scan_mode!r}")

            parts = [s]
            if not self.cfg.scan_only:
                parts.append(self._mix(s, R, Bq, Bk))
            if self.tower is not None:
                parts.append(self.tower(Bs, s))
        return torch.cat(parts, dim=-1).flatten(2), s

    def forward(self, idx, targets=None, zero_ops=False, scan_mode="full", return_ops=False):
        """-> (logits, loss), or (logits, loss, ops) with return_ops.

        loss is None without targets; targets of -100 are skipped (SFT prompt mask).
        In eval mode it is the plain cross-entropy.
        """
        Bs, Bq, Bk = self.emit(idx)
        if zero_ops:
            Bs = torch.zeros_like(Bs)
        feats, states = self.assemble(Bs, Bq, Bk, scan_mode=scan_mode)
        logits = self.readout(self.read_norm(feats))

        loss = None
        if targets is not None:
            flat = logits.flatten(0, 1).float()
            loss = F.cross_entropy(flat, targets.reshape(-1), ignore_index=-100)
            if self.training and self.cfg.op_l2 > 0:
                loss = loss + self.cfg.op_l2 * Bs.pow(2).sum(-1).mean()
            if self.training and self.cfg.z_loss > 0:
                loss = loss + self.cfg.z_loss * flat.logsumexp(-1).pow(2).mean()

        if return_ops:
            return logits, loss, {"Bs": Bs, "Bq": Bq, "Bk": Bk, "states": states}
        return logits, loss

    # ------------------------------------------------------------------
    # serving
    # ------------------------------------------------------------------

    @torch.no_grad()
    def generate(
        self,
        idx,
        max_new_tokens=64,
        temperature=0.8,
        top_k=40,
        repetition_penalty=1.0,
        eos_id=None,
    ):
        """Plain sampling, no cache: the window is re-emitted at each step."""
        done = torch.zeros(idx.shape[0], dtype=torch.bool, device=idx.device)
        for _ in range(max_new_tokens):
            window = idx[:, -self.cfg.max_seq_len :]
            logits = self(window)[0][:, -1].float()
            if repetition_penalty != 1.0:
                seen = logits.gather(1, window)
                seen = torch.where(seen > 0, seen / repetition_penalty, seen * repetition_penalty)
                logits = logits.scatter(1, window, seen)
            if temperature <= 0:
                nxt = logits.argmax(-1)
            else:
                logits = logits / temperature
                if top_k:
                    kth = logits.topk(min(top_k, logits.shape[-1])).values[:, -1:]
                    logits = logits.masked_fill(logits < kth, float("-inf"))
                nxt = torch.multinomial(logits.softmax(-1), 1).squeeze(-1)
            if eos_id is not None:
                nxt = nxt.masked_fill(done, eos_id)
                done |= nxt == eos_id
            idx = torch.cat([idx, nxt.unsqueeze(-1)], dim=1)
            if done.all():
                break
        return idx

    @torch.no_grad()
    def pin_record(self, idx):
        """Emit a (1, P) prompt once and pin its operators ahead of the tape."""
        if self.tape_mem is None:
            raise RuntimeError("pin_record needs use_tape_memory=True")
        Bs, _, Bk = self.emit(idx)
        self.tape_mem.pin(Bs, Bk)

    def clear_pinned(self):
        if self.tape_mem is not None:
            self.tape_mem.unpin()

    # ------------------------------------------------------------------
    # instruments
    # ------------------------------------------------------------------

    @torch.no_grad()
    def operator_stats(self, idx):
        """The numbers for the training log.

        boost_frac creeping towards 1 with null_frac behind it is the usual way to
        die: the state is dragged onto the null cone and the scan stops mixing.
        """
        Bs, Bq, Bk = self.emit(idx)
        R = rotor(Bs)
        s = self.scan(R)
        energy = Bs.pow(2)
        boost = energy[..., IS_BOOST.to(idx.device)].sum()
        stats = {
            "Bs_norm": Bs.norm(dim=-1).mean().item(),
            "Bq_norm": Bq.norm(dim=-1).mean().item(),
            "Bk_norm": Bk.norm(dim=-1).mean().item(),
            "boost_frac": (boost / energy.sum().clamp(min=1e-12)).item(),
            "null_frac": (eta_dot(s, s).abs() < 0.05).float().mean().item(),
            "isometry_err": isometry_error(R),
        }
        if self.wedge_mem is not None:
            stats["wedge_gate"] = self.wedge_mem.gate.sigmoid().mean().item()
            stats["wedge_half_life"] = self.wedge_mem.half_life().median().item()
        if self.tape_mem is not None:
            stats["tape_gate"] = self.tape_mem.gate.sigmoid().mean().item()
        return stats

    @torch.no_grad()
    def reversibility_error(self, idx, n_steps=16):
        """Scan n_steps forward, rewind with eta R^T eta, and measure the miss at s0."""
        R = rotor(self.emit(idx[:, :n_steps])[0])
        back = rewind(R, self.scan(R)[:, -1])
        return (back[:, 0] - self.initial_state(idx.shape[0])).abs().max().item()

    @torch.no_grad()
    def trace(self, idx):
        """Per-token view of one (1, T) prompt as plain lists, for the demo's side panel."""
        logits, _, ops = self(idx, return_ops=True)
        Bs, s = ops["Bs"][0], ops["states"][0]
        boost = IS_BOOST.to(idx.device)
        logp = logits[0].float().log_softmax(-1)
        surprise = -logp[:-1].gather(1, idx[0, 1:, None]).squeeze(1) / math.log(2)
        out = {
            "rotation": Bs[..., ~boost].norm(dim=-1).tolist(),  # (T, nb)
            "boost": Bs[..., boost].norm(dim=-1).tolist(),
            "eta_norm": eta_dot(s, s).tolist(),  # the sign says which side of the cone
            "entropy_bits": (-(logp.exp() * logp).sum(-1) / math.log(2)).tolist(),
            "surprise_bits": [None, *surprise.tolist()],
        }
        if self.eta_attn is not None:
            q = apply_rotor(rotor(ops["Bq"]), ops["states"])
            k = apply_rotor(rotor(ops["Bk"]), ops["states"])
            out["attention"] = self.eta_attn.weights(q, k)[0].mean(0).tolist()
        if self.tape_mem is not None:
            weights, cells = self.tape_mem.provenance(ops["Bq"], ops["Bk"])
            out["tape_cells"] = list(zip(cells[0].tolist(), weights[0].tolist(), strict=True))
        return out

    @torch.no_grad()
    def grade_energy(self, idx):
        """Mean square of each slice of the readout's input, taken before the LayerNorm.

        g6 is cubic in Bs, so it is the first to vanish when op_l2 is set too high.
        """
        feats, _ = self.assemble(*self.emit(idx))
        feats = feats.unflatten(-1, (self.cfg.n_blocks, -1))
        widths = {"state": DIM}
        if not self.cfg.scan_only:
            widths["mix"] = DIM
        if self.tower is not None:
            widths.update({f"g{k}": GRADE_DIM[k] for k in range(2, 7)})
        slices = feats.split(list(widths.values()), dim=-1)
        return {name: x.pow(2).mean().item() for name, x in zip(widths, slices, strict=True)}

    def param_count(self):
        total = sum(p.numel() for p in self.parameters())
        emb = self.tok_emb.weight.numel() + self.pos_emb.weight.numel()
        head = sum(p.numel() for p in self.readout.parameters())
        return {"total": total, "embedding": emb, "readout": head, "core": total - emb - head}

    def param_groups(self, weight_decay=0.1):
        """Decay the matrices. Leave norms, gates, embeddings and s0 alone."""
        matrices = {id(m.weight) for m in self.modules() if isinstance(m, nn.Linear)}
        decay = [p for p in self.parameters() if id(p) in matrices]
        rest = [p for p in self.parameters() if id(p) not in matrices]
        return [
            {"params": decay, "weight_decay": weight_decay},
            {"params": rest, "weight_decay": 0.0},
        ]

    # ------------------------------------------------------------------
    # splices (between training stages)
    # ------------------------------------------------------------------

    @torch.no_grad()
    def splice_vocab(self, n_new):
        """Append n_new tokens. New rows start at the mean of the old ones."""

        def grow(w):
            extra = w.mean(0, keepdim=True).expand(n_new, *w.shape[1:])
            return nn.Parameter(torch.cat([w, extra + 0.02 * torch.randn_like(extra)]))

        self.tok_emb.weight = grow(self.tok_emb.weight)
        self.readout.weight = grow(self.readout.weight)
        self.readout.bias = grow(self.readout.bias)
        self.cfg.vocab_size += n_new
        self.tok_emb.num_embeddings = self.readout.out_features = self.cfg.vocab_size

    @torch.no_grad()
    def splice_context(self, new_len):
        """Lengthen the position table by tiling it. The algebra side has no length."""
        old = self.pos_emb.weight
        reps = math.ceil(new_len / old.shape[0])
        self.pos_emb.weight = nn.Parameter(old.repeat(reps, 1)[:new_len].clone())
        self.pos_emb.num_embeddings = self.cfg.max_seq_len = new_len

    def export(self, step, **run_args):
        """Weights-only checkpoint. The trainer's own args ride along in `config`."""
        return {
            "model_state": {k: v.detach().cpu().clone() for k, v in self.state_dict().items()},
            "config": {**run_args, **asdict(self.cfg)},
            "step": int(step),
        }


def config_from_dict(d):
    """Checkpoint configs hold trainer args too (lr, data mix, ...); drop those."""
    known = {f.name for f in fields(OpEmitV2Config)}
    return OpEmitV2Config(**{k: v for k, v in d.items() if k in known})


if __name__ == "__main__":
    torch.manual_seed(0)
    cfg = OpEmitV2Config(
        vocab_size=101,
        d_model=32,
        n_layers=2,
        n_heads=2,
        d_ff=64,
        max_seq_len=24,
        n_blocks=3,
        use_wedge_memory=True,
        use_tape_memory=True,
    )
    net = OpEmitLMv2(cfg).eval()
    x = torch.randint(cfg.vocab_size, (2, 24))
    y = x.clone()
    y[:, 12:] = (y[:, 12:] + 1) % cfg.vocab_size
    with torch.no_grad():
        leak = (net(x)[0] - net(y)[0])[:, :12].abs().max().item()
    print("params       ", net.param_count())
    print("future leak  ", leak)
    print("rewind error ", net.reversibility_error(x))
    print("operators    ", net.operator_stats(x))
    assert leak == 0.0
