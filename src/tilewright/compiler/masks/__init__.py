"""`unmask`, in the order of its work.

| Once for each  | Module       | Does                                                              |
|----------------|--------------|-------------------------------------------------------------------|
| specialisation | `rewrite`    | Lowers descriptors, as Triton would                               |
|                | `terms`      | Reads each integer as a formula                                   |
|                | `analysis`   | Splits each mask into comparisons between formulas                |
|                | `parameters` | Finds which of a launch's arguments they need                     |
| new launch     | `proof`      | Decides each comparison, with the arithmetic of `intervals`       |
| set of proofs  | `rewrite`    | Makes the proved comparisons true; Triton then folds the masks    |
| launch         | `launch`     | Looks up the binary                                               |
"""
