from atom_jax.entrypoints.cli import main

raise SystemExit(main())
