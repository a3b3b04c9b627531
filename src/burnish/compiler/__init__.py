"""The compiler: graph → index IR → fused groups and schedules → tile IR → Triton source."""
