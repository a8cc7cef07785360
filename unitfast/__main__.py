from unitfast.cli import main

raise SystemExit(main())
