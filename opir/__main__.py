from opir.tools.cli import main

raise SystemExit(main())
