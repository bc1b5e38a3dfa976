"""vLLM asks for its platform while it is still being imported, so the answer is only a name."""


def name():
    return "cpu_platform.Platform"
