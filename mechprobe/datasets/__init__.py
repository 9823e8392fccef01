"""Where tasks come from: tables, bundled data, ConflictQA and the folders of Ju et al."""
