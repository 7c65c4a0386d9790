"""`gpu.batcher`: single requests, served in batches."""
