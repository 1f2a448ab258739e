"""tf_cnn_benchmarks, from a checkout on the nodes."""
