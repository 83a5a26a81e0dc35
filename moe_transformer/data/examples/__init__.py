"""Problems of separate examples, which are packed whole into rows."""
