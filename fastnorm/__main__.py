from fastnorm.cli import main

raise SystemExit(main())
