"""LLVM's inliner as a Gymnasium environment: `gymnasium.make("mlcompopt.env:Inlining-v0", ...)`."""

try:
    import gymnasium
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "mlcompopt.env needs Gymnasium. Install mlcompopt with its `env` extra.", name=error.name
    ) from error

from mlcompopt.env.inlining import InliningEnv

__all__ = ["InliningEnv"]

gymnasium.register("Inlining-v0", entry_point="mlcompopt.env:InliningEnv")
