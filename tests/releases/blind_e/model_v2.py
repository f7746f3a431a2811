"""A language model as a lattice gauge field on a line, with structure group SO(3,3).

The text fixes a connection, matter is transported by it, and the next token is predicted from
local observables. As a composition of maps,

    x --Phi--> B = (Bs, Bq, Bk) --exp--> (Rs, Rq, Rk) --scan--> s --> Gamma --> logits.

Only Phi is handed the tokens. Everything to its right is a functional of B, and is retarded:
the value at time t depends on B at times u <= t.

Index conventions, kept in every einsum of this file
----------------------------------------------------
    b        row of the batch
    t, u     time; u is always the earlier one
    r        stream: 0 = s (state), 1 = q (query), 2 = k (key)
    n        block, i.e. which copy of R^{3,3}
    a        plane, 15 of them, in the order of so33.PLANES
    i, j     vector component, 6 of them, timelike first
    d        width of the emitter
    f, g     width of the tower and of its hidden layer
    v        vocabulary

Equations of motion
-------------------
    Omega_t = B_t^a J_a                         generator
    R_t     = exp(Omega_t)                      link variable
    s_t     = Rs_t s_{t-1} / |Rs_t s_{t-1}|     state, from a learned vacuum s_{-1}
    q_t     = Rq_t s_t,   k_t = Rk_t s_t        query and key, also normalised
    y_t     = sum_u p(u | t) s_u                p ~ exp(beta eta(q_t, k_u) - m (t - u))

Why rays
--------
The group is not compact. A product of random links has a positive Lyapunov exponent, so |s|
grows exponentially while eta(s, s) stays put, and in single precision the invariant is soon the
difference of two huge numbers. We therefore keep the ray of s and drop its length. The action
on rays is still a group action, so nothing is lost in reversibility. Boosts are also given a
smaller range than rotations, which keeps the exponent small and the past legible for longer.

The trivial connection
----------------------
At Bs = 0 every link is the identity and s sits in the vacuum. The forms built on Bs vanish with
it. What remains is the little that Bq and Bk can say through the two memories.
"""

import math
from dataclasses import asdict, dataclass, fields, replace
from typing import NamedTuple

import so33
import torch
from model import Layer, Sphere, gaussian, retarded
from so33 import act, dot, ray
from t3v3_wedge_memory import T3V3WedgeMemory
from tape_memory import Tape, TapeMemory
from torch import nn
from wedge import DIM, hodge, wedge


@dataclass(frozen=True)
class Constants:
    """Everything that is chosen and not learned."""

    V: int = 50257  # size of the vocabulary
    T: int = 1024  # longest row
    d: int = 768  # width of the emitter
    L: int = 12  # depth of the emitter
    heads: int = 12  # heads of the emitter
    N: int = 32  # copies of R^{3,3}
    f: int = 1536  # width of the tower
    theta_max: float = 1.0  # largest angle in one plane, per link
    zeta_max: float = 0.25  # largest rapidity in one plane, per link
    halvings: int = 2  # scaling and squaring in the exponential map
    tape_depth: int = 8  # longest Wilson line; 0 leaves the tape out
    wedge_memory: bool = True  # whether to carry the bivector memory

    def __post_init__(self):
        if self.d % (2 * self.heads):
            raise ValueError("each head needs an even width, for its complex phases")
        if not 0 <= self.zeta_max <= self.theta_max:
            raise ValueError("expected 0 <= zeta_max <= theta_max")

    @classmethod
    def of(cls, record):
        """From a run's record, which also lists the optimiser's settings."""
        names = {field.name for field in fields(cls)}
        return cls(**{name: value for name, value in record.items() if name in names})


class Matter(NamedTuple):
    """The vector fields on the line, each of shape [b, t, n, i]."""

    s: torch.Tensor
    q: torch.Tensor
    k: torch.Tensor
    y: torch.Tensor
    memories: tuple


# ------------------------------------------------------------------------------------------------
# Tokens to connection
# ------------------------------------------------------------------------------------------------


class Emitter(nn.Module):
    """Phi: x[b, t] -> B[r, b, t, n, a].

    The three streams are one tensor, since they are three sections of the same bundle and differ
    only in what they later act on. Each coefficient is confined to (-ell_a, ell_a), where ell is
    theta_max on a compact plane and zeta_max on a hyperbolic one. That bounds |Omega|, which is
    what lets the exponential map get by with a fixed number of halvings.
    """

    def __init__(self, c):
        super().__init__()
        self.e = gaussian(c.V, c.d, fan=1)
        self.layers = nn.ModuleList(Layer(c.d, c.heads) for _ in range(c.L))
        self.sphere = Sphere(c.d)
        self.W = gaussian(3, c.N, 15, c.d, fan=2 * c.d)
        ell = torch.where(so33.KAPPA > 0, c.theta_max, c.zeta_max)
        self.register_buffer("ell", ell, persistent=False)

    def forward(self, x):
        h = nn.functional.embedding(x, self.e)
        for layer in self.layers:
            h = layer(h)
        return self.ell * torch.einsum("rnad,btd->rbtna", self.W, self.sphere(h)).tanh()


# ------------------------------------------------------------------------------------------------
# Transport
# ------------------------------------------------------------------------------------------------


def transport(R, vacuum):
    """s[b, t, n, i] from the links R[b, t, n, i, j], one tick at a time.

    A parallel prefix product would be shallower, but it multiplies long lines together before
    they meet a vector, and a long line is numerically of rank one. The plain recursion never
    holds anything worse conditioned than a single link.
    """
    s = ray(vacuum).expand(R.shape[0], -1, -1)
    path = []
    for link in R.unbind(1):
        s = nn.functional.normalize(act(link, s), dim=-1)
        path.append(s)
    return torch.stack(path, 1)


def wilson_line(R, u, t):
    """W(t, u) = R_t ... R_{u+1}, of shape [b, n, i, j]. It carries s_u to the ray of s_t."""
    if not -1 <= u <= t < R.shape[1]:
        raise ValueError(f"no line from {u} to {t} on a lattice of {R.shape[1]} sites")
    W = torch.eye(6).to(R).expand_as(R[:, 0])
    for link in R[:, u + 1 : t + 1].unbind(1):
        W = torch.einsum("bnij,bnjk->bnik", link, W)
    return W


def lyapunov_spectrum(R):
    """The six exponents of each block, lambda[b, n, i], by repeated QR.

    Because R preserves eta they come in pairs of opposite sign. How far the computed ones miss
    that is a fair estimate of the finite-length error.
    """
    Q = torch.eye(6).to(R).expand_as(R[:, 0])
    total = torch.zeros_like(Q[..., 0])
    for link in R.unbind(1):
        Q, upper = torch.linalg.qr(link @ Q)
        total = total + torch.einsum("bnii->bni", upper).abs().log()
    return (total / R.shape[1]).sort(-1, descending=True).values


class Propagator(nn.Module):
    """Attention in the indefinite metric, one head to a block.

    The weight of the past site u is a Boltzmann factor, with an inverse temperature beta and a
    mass m that screens distant sites. There is no value projection: what gets averaged is the
    state itself, so a constant state gives a constant answer whatever q and k may be.
    """

    def __init__(self, c):
        super().__init__()
        self.log_beta = nn.Parameter(torch.zeros(c.N))
        self.log_m = nn.Parameter(torch.linspace(-1.0, -4.0, c.N))

    def kernel(self, q, k):
        """p[b, n, t, u], normalised over u <= t."""
        t = torch.arange(q.shape[1]).to(q)
        overlap = torch.einsum("btni,buni->bntu", q * so33.ETA.to(q), k)
        screening = torch.einsum("n,tu->ntu", self.log_m.exp(), t[:, None] - t[None, :])
        return retarded(self.log_beta.exp()[:, None, None] * overlap - screening)

    def forward(self, q, k, s):
        return torch.einsum("bntu,buni->btni", self.kernel(q, k), s)


# ------------------------------------------------------------------------------------------------
# Observables
# ------------------------------------------------------------------------------------------------


class GradeTower(nn.Module):
    """Gamma: the local forms of each grade, mixed into one feature vector.

        grade 0     eta(s, s),  eta(s, y),  the Casimir of Bs
        grade 1     s,  y,  and whatever the memories return
        grade 2     Bs,  s ^ y
        grade 3     Bs ^ s
        grade 4     Bs ^ Bs, kept as its dual 2-form

    Bs ^ Bs vanishes exactly when Bs is a single plane, so the top storey measures how far the
    link is from a simple rotation. Grades 5 and 6 are dual to 1 and 0 and are left out. Every
    grade has a coupling matrix of its own, scaled by its own dimension, so that the big grades
    do not drown the small ones at the start of training.
    """

    def __init__(self, c, n_memories):
        super().__init__()
        sizes = [3, (2 + n_memories) * DIM[1], 2 * DIM[2], DIM[3], DIM[4]]
        self.C = nn.ParameterList(gaussian(c.f, c.N, size, fan=c.N * size) for size in sizes)
        self.inner, self.outer = Sphere(c.f), Sphere(c.f)
        self.U = gaussian(2, c.f, c.f, fan=c.f)
        self.D = gaussian(c.f, c.f, fan=4 * c.f)

    @staticmethod
    def forms(Bs, psi):
        """One tensor [b, t, n, component] for each grade."""
        s, y = psi.s, psi.y
        return [
            torch.stack([dot(s, s), dot(s, y), so33.casimir(Bs) / 6], -1),
            torch.cat([s, y, *psi.memories], -1),
            torch.cat([4 * Bs, wedge(s, 1, y, 1)], -1),
            wedge(Bs, 2, s, 1),
            hodge(wedge(Bs, 2, Bs, 2), 4),
        ]

    def by_grade(self, Bs, psi):
        """The contribution of each grade to the features, [grade, b, t, f]."""
        pairs = zip(self.C, self.forms(Bs, psi), strict=True)
        return torch.stack([torch.einsum("fnA,btnA->btf", C, form) for C, form in pairs])

    def forward(self, Bs, psi):
        phi = self.by_grade(Bs, psi).sum(0)
        gate, carrier = torch.einsum("rgf,btf->rbtg", self.U, self.inner(phi))
        phi = phi + torch.einsum("fg,btg->btf", self.D, nn.functional.silu(gate) * carrier)
        return self.outer(phi)


# ------------------------------------------------------------------------------------------------
# The whole system
# ------------------------------------------------------------------------------------------------


class HolonomyLM(nn.Module):
    """x[b, t] -> logits[b, t, v], which are minus the energies of the candidates for x_{t+1}.

    The output matrix H is not tied to the embedding: the two live in different spaces, and the
    only bridge between those spaces is meant to be the connection.
    """

    def __init__(self, c):
        super().__init__()
        self.c = c
        self.Phi = Emitter(c)
        self.vacuum = gaussian(c.N, 6, fan=6)
        self.G = Propagator(c)
        self.F = T3V3WedgeMemory(c.N) if c.wedge_memory else None
        self.tape = TapeMemory(c.N, c.tape_depth) if c.tape_depth else None
        self.Gamma = GradeTower(c, (self.F is not None) + (self.tape is not None))
        self.H = gaussian(c.V, c.f, fan=4 * c.f)
        self.mu = nn.Parameter(torch.zeros(c.V))

    def links(self, B):
        """R = exp(B^a J_a), over any leading indices."""
        return so33.exp(so33.hat(B), self.c.halvings)

    def matter(self, B):
        """Solve for the vector fields in the background B[r, b, t, n, a]."""
        Rs, Rq, Rk = self.links(B)
        s = transport(Rs, self.vacuum)
        q, k = ray(act(Rq, s)), ray(act(Rk, s))
        memories = []
        if self.F is not None:
            memories.append(self.F(q, k, s))
        if self.tape is not None:
            memories.append(self.tape(Rs, q, k))
        return Matter(s, q, k, self.G(q, k, s), tuple(memories))

    def forward(self, x):
        if x.shape[1] > self.c.T:
            raise ValueError(f"{x.shape[1]} sites on a lattice of {self.c.T}")
        B = self.Phi(x)
        phi = self.Gamma(B[0], self.matter(B))
        return torch.einsum("vf,btf->btv", self.H, phi) + self.mu

    def action(self, x):
        """S[b, t] = -log p(x_{t+1} | x_0 ... x_t), in nats. One site shorter than x."""
        log_p = self(x[:, :-1]).log_softmax(-1)
        return -log_p.gather(-1, x[:, 1:, None])[..., 0]

    @torch.no_grad()
    def sample(self, x, ticks, kT=1.0, top=None, generator=None):
        """Extend each row by `ticks` tokens, drawn at temperature kT.

        kT = 0 is the ground state. With `top`, only that many lowest levels are populated. The
        whole window is solved again at each tick, which is slow but leaves no cache to go stale.
        """
        for _ in range(ticks):
            energy = -self(x[:, -self.c.T :])[:, -1]
            if top is not None:
                edge = energy.kthvalue(min(top, self.c.V), -1, keepdim=True).values
                energy = energy.masked_fill(energy > edge, torch.inf)
            if kT == 0:
                new = energy.argmin(-1, keepdim=True)
            else:
                new = torch.multinomial((-energy / kT).softmax(-1), 1, generator=generator)
            x = torch.cat([x, new], 1)
        return x

    @torch.no_grad()
    def adjoin(self, extra):
        """A copy of the model with `extra` more tokens.

        The new rows start at the centre of mass of the old ones, so by convexity the partition
        function grows by a factor of at most 1 + extra / V and the old predictions barely move.
        """
        larger = HolonomyLM(replace(self.c, V=self.c.V + extra)).to(self.H)
        state = self.state_dict()
        for name in ("Phi.e", "H", "mu"):
            old = state[name]
            state[name] = torch.cat([old, old.mean(0).expand(extra, *old.shape[1:])])
        larger.load_state_dict(state)
        return larger


# ------------------------------------------------------------------------------------------------
# Measurements. None of these is used by forward.
# ------------------------------------------------------------------------------------------------


@torch.no_grad()
def loschmidt_echo(model, x):
    """Run the state to the end of the row and back; return |s_back - vacuum| as [b, n].

    Zero in exact arithmetic. In floating point it grows like eps exp(2 lambda T), with lambda
    the top Lyapunov exponent, and that sets how much of the tape can really be played back.
    """
    Rs = model.links(model.Phi(x)[0])
    start = ray(model.vacuum).expand(x.shape[0], -1, -1)
    tape = Tape(start)
    for link in Rs.unbind(1):
        tape.push(link)
    return (tape.rewind(x.shape[1]) - start).norm(dim=-1)


@torch.no_grad()
def noncommutativity(model, x):
    """|[Bs_t, Bs_{t-1}]| / (|Bs_t| |Bs_{t-1}|), as [b, t - 1, n].

    This is the first Baker-Campbell-Hausdorff correction to the sum of two generators. Were it
    zero everywhere, the state would know which tokens had passed but not in what order.
    """
    Bs = model.Phi(x)[0]
    now, before = Bs[:, 1:], Bs[:, :-1]
    scale = (now.norm(dim=-1) * before.norm(dim=-1)).clamp(min=1e-12)
    return so33.bracket(now, before).norm(dim=-1) / scale


@torch.no_grad()
def correlator(model, x, longest=16):
    """The connected two-point function of the state, C(lag) / C(0), as [lag, n].

    The product is the Euclidean one, so that C(0) is positive. A slow decay says that the links
    are small or that they share an axis; it does not say that the readout uses the memory.
    """
    s = model.matter(model.Phi(x)).s
    s = s - s.mean((0, 1))
    T = s.shape[1]
    C = torch.stack(
        [
            torch.einsum("btni,btni->n", s[:, lag:], s[:, : T - lag]) / (T - lag)
            for lag in range(min(longest + 1, T))
        ]
    )
    return C / C[0].clamp(min=1e-12)


@torch.no_grad()
def participation(model, x):
    """How many of its 15 N directions each stream really explores, as [r].

    The participation ratio (tr C)^2 / tr C^2 of the covariance C of the coefficients: 1 for a
    stream confined to a line, 15 N for an isotropic one.
    """
    B = model.Phi(x).flatten(3).flatten(1, 2)
    B = B - B.mean(1, keepdim=True)
    C = torch.einsum("rtA,rtC->rAC", B, B)
    return torch.einsum("rAA->r", C) ** 2 / torch.einsum("rAC,rCA->r", C, C)


@torch.no_grad()
def rapidities(W):
    """The three rapidities of a group element, largest first, as [..., 3].

    In the Cartan decomposition W = K exp(A) K', with K and K' in SO(3) x SO(3), the singular
    values of W are exp(+zeta) and exp(-zeta). All three vanish only for a pure rotation.
    """
    return torch.linalg.svdvals(W)[..., :3].log()


@torch.no_grad()
def susceptibility(model, x, u, epsilon=1e-2, generator=None):
    """The response of the logits at each time to a small random kick of Bs at time u, as [t].

    Tokens are held fixed, so this follows the disturbance through the scan and the memories
    alone. It is a retarded Green's function and must vanish identically for t < u. At t = u it
    includes the direct coupling of Bs to the tower; after that, only what was transported.
    """
    B = model.Phi(x)
    kick = torch.zeros_like(B)
    kick[0, :, u] = epsilon * torch.randn(B[0, :, u].shape, generator=generator).to(B)
    plus, minus = (model.Gamma(A[0], model.matter(A)) for A in (B + kick, B - kick))
    chi = torch.einsum("vf,btf->btv", model.H, plus - minus) / (2 * epsilon)
    return chi.square().mean((0, 2)).sqrt()


@torch.no_grad()
def sector_power(model, x):
    """The share of |B|^2 that lies in rotations, as [r]; the rest lies in boosts."""
    power = model.Phi(x).square().mean((1, 2, 3))
    compact = (so33.KAPPA > 0).to(power)
    return torch.einsum("ra,a->r", power, compact) / power.sum(-1)


@torch.no_grad()
def thermodynamics(model, x, kT=1.0):
    """Mean energy, entropy and heat capacity of the next-token ensemble, per site."""
    energy = -model(x)
    log_p = (-energy / kT).log_softmax(-1)
    p = log_p.exp()
    mean = torch.einsum("btv,btv->bt", p, energy)
    variance = torch.einsum("btv,btv->bt", p, (energy - mean[..., None]) ** 2)
    return {
        "energy": mean.mean().item(),
        "entropy_bits": -torch.einsum("btv,btv->bt", p, log_p).mean().item() / math.log(2),
        "heat_capacity": variance.mean().item() / kT**2,
    }


@torch.no_grad()
def logbook(model, x):
    """The numbers worth watching during a run, from one batch x[b, t] with t >= 2."""
    B = model.Phi(x)
    R = model.links(B)
    psi = model.matter(B)
    power = model.Gamma.by_grade(B[0], psi).square().mean((1, 2, 3))
    p = model.G.kernel(psi.q, psi.k)
    t = torch.arange(x.shape[1]).to(p)
    reach = torch.einsum("bntu,tu->bnt", p, t[:, None] - t[None, :])
    W = wilson_line(R[0], -1, min(7, x.shape[1] - 1))
    return {
        "group_defect": so33.defect(R).item(),
        "wilson_trace": torch.einsum("bnii->bn", W).mean().item() / 6,
        "lyapunov_top": lyapunov_spectrum(R[0])[..., 0].mean().item(),
        "wilson_rapidity": rapidities(W)[..., 0].mean().item(),
        "rotation_share": sector_power(model, x).tolist(),
        "response_after_one_tick": susceptibility(model, x, 0)[1].item(),
        "echo": loschmidt_echo(model, x).amax().item(),
        "noncommutativity": noncommutativity(model, x).mean().item(),
        "one_step_correlation": correlator(model, x, 1)[1].mean().item(),
        "timelike_fraction": (dot(psi.s, psi.s) < 0).float().mean().item(),
        "saturation": (B.abs() > 0.95 * model.Phi.ell).float().mean().item(),
        "attention_reach": reach.mean().item(),
        "grade_power": (power / power.sum()).tolist(),
        "participation": participation(model, x).tolist(),
        **thermodynamics(model, x),
    }


# ------------------------------------------------------------------------------------------------
# On disk
# ------------------------------------------------------------------------------------------------


def save(model, path, step, **notes):
    """Weights, constants and step; `notes` (plain numbers and strings) join the constants."""
    config = {**asdict(model.c), **notes}
    torch.save({"theta": dict(model.state_dict()), "config": config, "step": step}, path)


def load(path, device="cpu"):
    """The model in evaluation mode, and the step at which it was saved."""
    record = torch.load(path, map_location="cpu", weights_only=True)
    model = HolonomyLM(Constants.of(record["config"]))
    model.load_state_dict(record["theta"])
    return model.to(device).eval(), record["step"]
