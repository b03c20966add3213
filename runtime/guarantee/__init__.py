"""What turns an engine's raw outputs into guaranteed ones: widening, the domain check and drift."""
