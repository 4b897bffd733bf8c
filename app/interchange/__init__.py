"""Files for other programs: exports, imports, and what PaddlePaddle saved."""
