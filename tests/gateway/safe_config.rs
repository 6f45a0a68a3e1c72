//! Configs that are cut, foreign or doubtful are read the safe way.
