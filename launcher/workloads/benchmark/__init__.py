"""What tf_cnn_benchmarks and the bundled cnn benchmark share."""
