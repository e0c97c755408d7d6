from hypothesis import HealthCheck, settings

# Seeded, and with no deadline: the first example of a test may compile a kernel.
settings.register_profile(
    "lowp", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("lowp")
